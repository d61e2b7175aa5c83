// How a kernel's start mode shapes its launch. The tuner uses these rules too, so that it times what a model will run.
#pragma once
#include <stdint.h>

#include "cuda/driver.h"

namespace tc {

// When and where a launch's blocks may start. All but the first are programmatic dependent launches.
enum class Start {
  kAfter,  // once the previous launch has ended
  kEarly,  // sooner, since the kernel itself waits for the previous one
  // Early, and with all of the L1 cache configured as shared memory. A multiprocessor changes that split only when it
  // is idle, so kernels that differ in it cannot run side by side.
  kEarlyBeside,
  // Like kEarlyBeside. With no more blocks than multiprocessors, each block also claims half of the shared memory.
  // Otherwise early blocks pile up on whichever multiprocessors are free first.
  kEarlySpread,
};

struct Multiprocessors {
  int count;
  int shared_bytes;  // of each
};

// The shared memory to launch with, for a kernel whose code uses `used_bytes`. It is largest for one block.
inline int launch_shared_bytes(const Multiprocessors& gpu, Start start, int used_bytes, int64_t blocks) {
  const bool spread = start == Start::kEarlySpread && blocks <= gpu.count;
  const int claimed = spread ? gpu.shared_bytes / 2 : 0;
  return used_bytes > claimed ? used_bytes : claimed;
}

// Sets the attributes that a loaded function needs before its first launch.
inline Result configure_function(decltype(Driver::set_function_attribute) set_attribute, Handle function,
                                 const Multiprocessors& gpu, Start start, int used_bytes) {
  constexpr int kMostDynamicSharedBytes = 8, kSharedCarveOutPercent = 9;  // of CUfunction_attribute
  const int most_bytes = launch_shared_bytes(gpu, start, used_bytes, 1);
  if (const Result failure = set_attribute(function, kMostDynamicSharedBytes, most_bytes)) return failure;
  return start >= Start::kEarlyBeside ? set_attribute(function, kSharedCarveOutPercent, 100) : 0;
}

}  // namespace tc
