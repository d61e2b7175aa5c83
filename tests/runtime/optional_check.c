/* Calls the model of test_optional_ports.py with its optional tensors left out. Prints each expectation that fails. */
#include <stdio.h>
#include <string.h>

#include "tc_model.h"

#define EXPECT(condition) ((condition) ? 0 : printf("line %d: %s (%s)\n", __LINE__, #condition, error.message))

int main(void) {
  tc_error error = {0};
  tc_model* model;
  int64_t shape[] = {2}, a[] = {1, 2}, b_copy[2];
  int32_t c[] = {5, 6}, c_copy[2];
  tc_tensor one[1], two[2], inputs[3], outputs[3];
  EXPECT(tc_model_create(NULL, &model, &error) == TC_OK);

  /* Arrays with room for the required tensors alone. */
  one[0] = tc_contiguous(a, TC_INT64, 1, shape);
  EXPECT(tc_model_layout(one, 1, one, two, 2, &error) == TC_OK && one[0].data == a);
  two[0].data = b_copy;
  two[1].data = c_copy;
  EXPECT(tc_model_run(model, one, 1, two, 2, NULL, &error) == TC_OK && b_copy[1] == -1 && c_copy[1] == 7);
  EXPECT(tc_model_run(model, one, 1, two, 1, NULL, &error) == TC_ERROR_USAGE);
  EXPECT(tc_model_run(model, one, 0, two, 2, NULL, &error) == TC_ERROR_INPUT);

  /* Arrays as long as the model says, filled in only where the caller knows the tensor. */
  memset(inputs, 0, sizeof inputs);
  memset(outputs, 0, sizeof outputs);
  inputs[0] = one[0];
  inputs[2] = tc_contiguous(c, TC_INT32, 1, shape);
  memcpy(outputs, two, sizeof two);
  EXPECT(tc_model_describe()->input_count == 3 && tc_model_describe()->output_count == 3);
  EXPECT(tc_model_run(model, inputs, 3, outputs, 3, NULL, &error) == TC_OK && b_copy[0] == -1 && c_copy[1] == 6);
  tc_model_destroy(model);
  return 0;
}
