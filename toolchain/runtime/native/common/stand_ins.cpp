#include "common/stand_ins.h"

#include <stdlib.h>
#include <string.h>

#include "common/checks.h"
#include "common/device.h"
#include "common/host_memory.h"

namespace tc {
namespace {

// Replaces the memory with a larger block. Its size is returned, or 0 on failure, and not yet recorded.
int64_t grow_stand_in(Device* device, StandIn& stand_in, int64_t bytes, tc_error* error) {
  const int64_t roomy = maximum(bytes, 2 * stand_in.bytes);  // since sizes often creep up call by call
  release_stand_in(device, stand_in);
  stand_in.data = allocate(device, roomy, error);
  return stand_in.data ? roomy : 0;
}

}  // namespace

bool reserve_output(Device* device, StandIn& stand_in, int64_t bytes, tc_error* error) {
  if (bytes <= stand_in.bytes) return true;
  stand_in.bytes = grow_stand_in(device, stand_in, bytes, error);
  return stand_in.bytes > 0;
}

bool reserve_input(Device* device, StandIn& stand_in, const tc_tensor& layout, int64_t value, tc_error* error) {
  if (layout.bytes <= stand_in.bytes) return true;
  const int64_t bytes = grow_stand_in(device, stand_in, layout.bytes, error);
  char* values = bytes > 0 ? static_cast<char*>(allocate_host(bytes, error)) : nullptr;
  if (!values) return false;
  // Every host is little-endian, so a narrower integer is the start of a wider one.
  const int64_t width = element_bytes(layout.dtype);
  for (int64_t offset = 0; offset < bytes; offset += width) memcpy(values + offset, &value, width);
  const bool filled = upload(device, stand_in.data, values, bytes, error);
  free(values);
  if (filled) stand_in.bytes = bytes;
  return filled;
}

void release_stand_in(Device* device, StandIn& stand_in) {
  void* data = stand_in.data;
  stand_in = {};
  if (data) release(device, data);
}

}  // namespace tc
