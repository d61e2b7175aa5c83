// The CPU's side of the wrapper: see device.h.
#pragma once
#include "cpu_kernel.h"
#include "program.h"

namespace tc {

bool launch(Run& run, int handle, tc_cpu_kernel& kernel, Buffers buffers, Integers integers);

}  // namespace tc
