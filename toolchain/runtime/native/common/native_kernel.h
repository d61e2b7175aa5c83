// A custom operator in C or C++, as the wrapper and the devices see it.
#pragma once
#include "common/program.h"
#include "tc_operator.h"

namespace tc {

struct NativeKernel {
  const char* name;  // of the user's function
  // Generated. Completes the call from a launch's buffers and integers, and makes it.
  int32_t (*adapter)(tc_operator_call& call, void* const* buffers, const int64_t* integers);
};

// `call` has the device's part: the stream or the threads. Without threads, its tasks run on the caller.
bool call_native(const NativeKernel& kernel, tc_operator_call call, void* const* buffers, const int64_t* integers,
                 tc_error* error);

// For an adapter. `layout` holds the shape and then the strides.
tc_tensor strided(void* data, tc_dtype dtype, int rank, const int64_t* layout);

// Each device defines it.
bool launch(Run& run, int handle, const NativeKernel& kernel, Buffers buffers, Integers integers);

}  // namespace tc
