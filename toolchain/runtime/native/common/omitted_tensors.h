// Device memory that takes the place of the optional inputs and outputs that a caller leaves out.
#pragma once
#include "common/program.h"

namespace tc {

// All zeros is an empty one.
struct OmittedTensor {
  void* data;
  int64_t bytes;
};

// Makes `tensor` at least `bytes` long. It keeps its memory from run to run.
bool reserve_output(Device* device, OmittedTensor& tensor, int64_t bytes, tc_error* error);

// The same for the input of that `layout`, an integer tensor whose every element is `value`.
bool reserve_input(Device* device, OmittedTensor& tensor, const tc_tensor& layout, int64_t value, tc_error* error);

void release_omitted(Device* device, OmittedTensor& tensor);

}  // namespace tc
