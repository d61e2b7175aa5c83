#include "common/omitted_tensors.h"

#include <stdlib.h>
#include <string.h>

#include "common/checks.h"
#include "common/device.h"
#include "common/host_memory.h"

namespace tc {
namespace {

// Replaces the memory with a larger block. Its size is returned, or 0 on failure, and not yet recorded.
int64_t grow_omitted(Device* device, OmittedTensor& tensor, int64_t bytes, tc_error* error) {
  const int64_t roomy = maximum(bytes, 2 * tensor.bytes);  // since sizes often creep up call by call
  release_omitted(device, tensor);
  tensor.data = allocate(device, roomy, error);
  return tensor.data ? roomy : 0;
}

}  // namespace

bool reserve_output(Device* device, OmittedTensor& tensor, int64_t bytes, tc_error* error) {
  if (bytes <= tensor.bytes) return true;
  tensor.bytes = grow_omitted(device, tensor, bytes, error);
  return tensor.bytes > 0;
}

bool reserve_input(Device* device, OmittedTensor& tensor, const tc_tensor& layout, int64_t value, tc_error* error) {
  if (layout.bytes <= tensor.bytes) return true;
  const int64_t bytes = grow_omitted(device, tensor, layout.bytes, error);
  char* values = bytes > 0 ? static_cast<char*>(allocate_host(bytes, error)) : nullptr;
  if (!values) return false;
  // Every host is little-endian, so a narrower integer is the start of a wider one.
  const int64_t width = element_bytes(layout.dtype);
  for (int64_t offset = 0; offset < bytes; offset += width) memcpy(values + offset, &value, width);
  const bool filled = upload(device, tensor.data, values, bytes, error);
  free(values);
  if (filled) tensor.bytes = bytes;
  return filled;
}

void release_omitted(Device* device, OmittedTensor& tensor) {
  void* data = tensor.data;
  tensor = {};
  if (data) release(device, data);
}

}  // namespace tc
