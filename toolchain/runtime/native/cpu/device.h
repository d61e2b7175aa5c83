// The CPU's side of the wrapper: see common/device.h.
#pragma once
#include "common/native_kernel.h"
#include "common/program.h"
#include "cpu/kernel.h"

namespace tc {

bool launch(Run& run, int handle, tc_cpu_kernel& kernel, Buffers buffers, Integers integers);

// For --inline-kernels, where a kernel is part of the wrapper. A launch with hooks or a profiler is not inlined.
template <tc_cpu_kernel& Kernel>
struct Inlined {};

// Turns the failure that the last kernel reported, if any, into the run's error.
bool check_launch(Run& run, int handle);

template <tc_cpu_kernel& Kernel>
inline __attribute__((always_inline)) bool launch(Run& run, int handle, Inlined<Kernel>, Buffers buffers,
                                                  Integers integers) {
  if (run.hooks || run.microseconds) return launch(run, handle, Kernel, buffers, integers);
  Kernel(reinterpret_cast<tc_cpu*>(run.device), buffers.begin(), integers.begin());
  return check_launch(run, handle);
}

}  // namespace tc
