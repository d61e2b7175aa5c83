/* Uses functions, instances, state and new weights of nets.py's model through the C interface alone. */
#include <stdio.h>
#include <string.h>

#include "tc_model.h"

#define REQUIRE(condition)                                         \
  if (!(condition)) {                                              \
    printf("line %d: %s\n", __LINE__, error.message);              \
    fflush(stdout);                                                \
    return 1;                                                      \
  }

int main(int argc, char** argv) {
  tc_error error = {0};
  tc_create_options options = {0};
  tc_model *model, *other;
  float x[24], y[40] = {0}, sum, scores[20], total[32], head[128] = {0}, bias[4] = {1, 2, 3, 4};
  const int64_t x_shape[] = {3, 8}, y_shape[] = {5, 8}, scores_shape[] = {5, 4}, head_shape[] = {4, 32}, width = 32, four = 4;
  tc_tensor input = tc_contiguous(x, TC_FLOAT32, 2, x_shape), output = tc_contiguous(&sum, TC_FLOAT32, 0, NULL);
  tc_named_tensor state, weights[2];
  int k, read = tc_model_find_function("read");
  for (k = 0; k < 24; ++k) x[k] = 1;
  output.bytes = sizeof sum;

  REQUIRE(argc == 2 && read == 1 && tc_model_find_function("none") == -1 && !tc_model_describe_function(3));
  REQUIRE(tc_model_describe()->function_count == 3 && !strcmp(tc_model_describe_function(2)->name, "look"));
  REQUIRE(tc_model_describe()->state_count == 1 && !strcmp(tc_model_describe()->states[0].name, "total"));
  options.size = sizeof options;
  options.weights_path = argv[1];
  REQUIRE(!tc_model_create(&options, &model, &error) && !tc_model_create_instance(model, NULL, &other, &error));
  REQUIRE(!tc_model_run(model, &input, 1, &output, 1, NULL, &error) && sum > 0);

  state.name = "total";
  state.tensor = tc_contiguous(total, TC_FLOAT32, 1, &width);
  REQUIRE(!tc_model_read_state(model, &state, 1, &error) && !tc_model_write_state(other, &state, 1, &error));
  total[0] = sum;
  REQUIRE(!tc_model_run(other, &input, 1, &output, 1, NULL, &error) && sum == 2 * total[0]);
  state.name = "totl";
  REQUIRE(tc_model_write_state(other, &state, 1, &error) == TC_ERROR_INPUT && strstr(error.message, "totl"));

  weights[0].name = "head.weight";
  weights[0].tensor = tc_contiguous(head, TC_FLOAT32, 2, head_shape);
  weights[1].name = "head.bias";
  weights[1].tensor = tc_contiguous(bias, TC_FLOAT32, 1, &width);
  REQUIRE(tc_model_load_weights(model, weights, 2, &error) && strstr(error.message, "head.bias"));
  weights[1].tensor = tc_contiguous(bias, TC_FLOAT32, 1, &four);
  REQUIRE(!tc_model_load_weights(model, weights, 2, &error));
  tc_model_destroy(model);

  input = tc_contiguous(y, TC_FLOAT32, 2, y_shape);
  output = tc_contiguous(scores, TC_FLOAT32, 2, scores_shape);
  output.bytes = sizeof scores;
  REQUIRE(tc_model_run_function(other, 3, &input, 1, &output, 1, NULL, &error));
  REQUIRE(!tc_model_run_function(other, read, &input, 1, &output, 1, NULL, &error));
  REQUIRE(!memcmp(scores + 16, bias, sizeof bias));
  tc_model_destroy(other);
  return 0;
}
