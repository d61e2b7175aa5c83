#include "common/native_kernel.h"

#include "common/checks.h"

namespace tc {
namespace {

void run_in_turn(const tc_operator_call*, int64_t count, tc_operator_task* task, void* context) {
  for (int64_t k = 0; k < count; ++k) task(context, k);
}

}  // namespace

bool call_native(const NativeKernel& kernel, tc_operator_call call, void* const* buffers, const int64_t* integers,
                 tc_error* error) {
  char message[sizeof error->message] = "";
  call.size = sizeof call;
  call.message = message;
  call.message_capacity = sizeof message;
  if (!call.parallel) {
    call.parallel = run_in_turn;
    call.threads = 1;
  }
  const int32_t status = kernel.adapter(call, buffers, integers);
  if (status == 0) return true;
  message[sizeof message - 1] = 0;
  if (message[0]) return fail(error, TC_ERROR_ASSERTION, "%s: %s", kernel.name, message);
  return fail(error, TC_ERROR_ASSERTION, "%s failed with status %d", kernel.name, status);
}

tc_tensor strided(void* data, tc_dtype dtype, int rank, const int64_t* layout) {
  tc_tensor tensor = tc_contiguous(data, dtype, rank, layout);
  for (int d = 0; d < rank; ++d) tensor.strides[d] = layout[rank + d];
  tensor.bytes = span_bytes(tensor);
  return tensor;
}

}  // namespace tc
