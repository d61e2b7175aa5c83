// Refuses a processor that lacks the model's instructions, before any of them runs.
#pragma once
#include "program.h"

namespace tc {

// Comes before every call into the wrapper, which holds the kernels' instructions if they are inline. Quick.
bool check_processor(tc_error* error);

}  // namespace tc
