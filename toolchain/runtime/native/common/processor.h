// Refuses a processor that lacks the model's instructions, before any of them runs.
#pragma once
#include "common/program.h"

namespace tc {

// Must come before every call into the wrapper, since with --inline-kernels that holds such instructions too.
// The processor is examined only once, so a call costs next to nothing.
bool check_processor(tc_error* error);

}  // namespace tc
