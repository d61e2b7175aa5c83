#include <string.h>

#include "tc_operator.h"

typedef struct {
  const tc_tensor* x;
  float *sums, *scaled;
  float scale;
} Rows;

static void one_row(void* context, int64_t row) {
  const Rows* rows = context;
  const tc_tensor* x = rows->x;
  rows->sums[row] = 0;
  for (int64_t k = 0; k < x->shape[1]; ++k) {
    const float value = ((const float*)x->data)[row * x->strides[0] + k * x->strides[1]];
    rows->sums[row] += value;
    rows->scaled[row * x->shape[1] + k] = value * rows->scale;
  }
}

/* (Tensor x, float scale=2.0) -> (Tensor, Tensor) */
static int32_t sums_and_scaled(const tc_operator_call* call) {
  Rows rows = {tc_tensor_argument(call, 0), call->results[0].data, call->results[1].data, tc_real_argument(call, 1)};
  call->parallel(call, rows.x->shape[0], one_row, &rows);
  return 0;
}

/* (Tensor(a!) x, SymInt shift, Tensor? bias, *, str mode) -> () */
static int32_t rotate(const tc_operator_call* call) {
  const tc_tensor *x = tc_tensor_argument(call, 0), *bias = tc_tensor_argument(call, 2);
  const int64_t count = tc_element_count(x), shift = tc_integer_argument(call, 1);
  const float sign = strcmp(call->arguments[3].text, "negate") == 0 ? -1 : 1;
  float *values = x->data, *old = call->workspace;
  if (call->workspace_bytes != 4 * count || call->result_count != 0) return tc_fail(call, "the call is wrong");
  memcpy(old, values, 4 * count);
  for (int64_t k = 0; k < count; ++k) {
    if (old[k] > 100) return tc_fail(call, "element %d is too large", (int)k);
    values[(k + shift) % count] = sign * old[k] + (bias ? *(const float*)bias->data : 0);
  }
  return 0;
}

/* (Tensor[] parts, float[] weights, int[] powers) -> Tensor */
static int32_t mixed(const tc_operator_call* call) {
  const tc_argument* given = call->arguments;
  float* result = call->results[0].data;
  for (int64_t k = 0; k < tc_element_count(call->results); ++k) {
    result[k] = 0;
    for (int part = 0; part < given[0].count; ++part) {
      result[k] += ((const float*)given[0].tensors[part].data)[k] * given[1].reals[part] * (1 << given[2].integers[part]);
    }
  }
  return 0;
}
