// The CPU's side of the wrapper: see device.h.
#pragma once
#include "cpu_kernel.h"
#include "program.h"

namespace tc {

bool launch(Run& run, int handle, tc_cpu_kernel& kernel, Buffers buffers, Integers integers);

// For --inline-kernels, where a kernel is part of the wrapper. A launch that is observed takes the usual way.
template <tc_cpu_kernel& Kernel>
struct Inlined {};

bool check_launch(Run& run, int handle);

template <tc_cpu_kernel& Kernel>
inline __attribute__((always_inline)) bool launch(Run& run, int handle, Inlined<Kernel>, Buffers buffers,
                                                  Integers integers) {
  if (run.hooks || run.microseconds) return launch(run, handle, Kernel, buffers, integers);
  Kernel(reinterpret_cast<tc_cpu*>(run.device), buffers.begin(), integers.begin());
  return check_launch(run, handle);
}

}  // namespace tc
