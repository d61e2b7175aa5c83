/* What a custom operator in C or C++ sees of tc. Fields are only ever added, at the end of tc_operator_call.
 *
 * An operator is a function `int32_t name(const tc_operator_call* call)` that returns 0, or the result of tc_fail.
 * Several instances of a model may call it at once. It must not keep any pointer of the call.
 */
#ifndef TC_OPERATOR_H
#define TC_OPERATOR_H

#include <stdarg.h>
#include <stdio.h>

#include "tc_model.h"

/* An argument of the operator's schema: `count` values, in the one array that is not NULL. None has a count of 0. */
typedef struct tc_argument {
  int64_t count;
  const tc_tensor* tensors;
  const int64_t* integers; /* a bool is 0 or 1, and a dtype is a tc_dtype */
  const double* reals;
  const char* text; /* ends with a zero byte */
} tc_argument;

typedef struct tc_operator_call tc_operator_call;
typedef void tc_operator_task(void* context, int64_t task);

struct tc_operator_call {
  size_t size;
  const tc_argument* arguments; /* in the schema's order, with its defaults filled in */
  const tc_tensor* results;     /* contiguous, and to be filled */
  int32_t argument_count;
  int32_t result_count;
  void* workspace; /* memory of the device for this call alone: aligned to 256 bytes, and not cleared */
  int64_t workspace_bytes;
  void* stream; /* on CUDA, the CUstream to queue all work on; tensors are then in the GPU's memory */
  /* Runs tasks 0 to count - 1 on the model's `threads` threads, and returns when all have finished. A task must not
   * call it, nor tc_fail, nor throw.
   */
  void (*parallel)(const tc_operator_call* call, int64_t count, tc_operator_task* task, void* context);
  int64_t threads;
  char* message; /* for tc_fail */
  size_t message_capacity;
  void* runtime; /* tc's own */
};

/* Argument k as a tensor, or NULL if it is None. */
static inline const tc_tensor* tc_tensor_argument(const tc_operator_call* call, int k) {
  return call->arguments[k].tensors;
}

/* Argument k as an integer or a bool, or 0 if it is None. */
static inline int64_t tc_integer_argument(const tc_operator_call* call, int k) {
  return call->arguments[k].integers ? call->arguments[k].integers[0] : 0;
}

/* Argument k as a real number, even if the caller gave an integer. */
static inline double tc_real_argument(const tc_operator_call* call, int k) {
  return call->arguments[k].reals ? call->arguments[k].reals[0] : (double)tc_integer_argument(call, k);
}

static inline int64_t tc_element_count(const tc_tensor* tensor) {
  int64_t count = 1;
  for (int d = 0; d < tensor->rank; ++d) count *= tensor->shape[d];
  return count;
}

/* `return tc_fail(call, ...)` fails the run with a message in the manner of printf. tc adds the model's line. */
__attribute__((format(printf, 2, 3))) static inline int32_t tc_fail(const tc_operator_call* call, const char* format,
                                                                    ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(call->message, call->message_capacity, format, values);
  va_end(values);
  return 1;
}

#endif
