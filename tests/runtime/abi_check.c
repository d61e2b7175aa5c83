/* Drives the `accumulator` of handmade.py through the C interface, mistakes included. Prints what went wrong. */
#include <stdio.h>
#include <string.h>

#include "tc_model.h"

static int failures;
static tc_error error;

#define EXPECT(condition) \
  if (!(condition)) failures += printf("line %d: %s; last message: %s\n", __LINE__, #condition, error.message) > 0
#define REFUSED(call, code, text) EXPECT((call) == code && error.status == code && strstr(error.message, text))
#define RUN(options) tc_model_run(model, in, 2, out, 2, options, &error)

static int32_t profiled[4];

static void note(void* model, int32_t handle, const char* key, int64_t count, double microseconds) {
  profiled[handle] += count;
  EXPECT(strcmp(key, tc_model_describe()->launch_keys[handle - 1]) == 0 && microseconds >= 0);
  REFUSED(tc_model_reset(model, &error), TC_ERROR_USAGE, "callback");
}

static int open_hooks, hooked;

static void* begin(void* user, const tc_launch* launch) {
  EXPECT(user == &hooked && open_hooks++ == 0 && launch->size >= sizeof *launch && launch->handle == ++hooked);
  EXPECT(strcmp(launch->name, "add_floats") == 0 && launch->key[11] == '0' + hooked && launch->grid[0] == 0);
  EXPECT(launch->input_count == 2 && launch->output_count == 1 && launch->inputs[1].dtype == TC_FLOAT32);
  EXPECT(launch->inputs[0].rank == 1 && launch->inputs[0].shape[0] == (hooked == 3 ? 2 : 3));
  return launch->outputs[0].data;
}

static void end(void* user, const tc_launch* launch, void* context) {
  EXPECT(user == &hooked && --open_hooks == 0 && context == launch->outputs[0].data);
  EXPECT(launch->handle != 3 || ((float*)context)[1] == 10);
}

int main(int argc, char** argv) {
  const tc_model_info* info = tc_model_describe();
  EXPECT(argc == 2 && tc_abi_version() >= TC_ABI_VERSION && info->size >= sizeof *info && strcmp(info->device, "cpu") == 0);
  EXPECT(info->input_count == 2 && info->output_count == 2 && info->launch_count == 3 && info->state_bytes == 12);
  EXPECT(info->inputs[0].shape[0] == 3 && info->inputs[1].shape[0] == TC_DYNAMIC && info->inputs[1].strides[0] == 1);
  EXPECT(strcmp(info->outputs[1].name, "double") == 0 && info->outputs[1].dtype == TC_FLOAT32);

  tc_model* model;
  tc_create_options options = {.weights_path = argv[1]};
  REFUSED(tc_model_create(&options, &model, &error), TC_ERROR_USAGE, "size");
  REFUSED(tc_model_create(NULL, &model, &error), TC_ERROR_WEIGHTS, "weights_path");
  options = (tc_create_options){.size = sizeof options, .weights_path = "absent.bin"};
  REFUSED(tc_model_create(&options, &model, &error), TC_ERROR_WEIGHTS, "absent.bin");
  options = (tc_create_options){.size = sizeof options, .weights_path = argv[1], .weights_offset = 256};
  REFUSED(tc_model_create(&options, &model, &error), TC_ERROR_WEIGHTS, "has 268 bytes");
  EXPECT(model == NULL);
  tc_model_destroy(model);

  /* A caller from the past has a shorter structure, and one from the future a longer one. */
  options = (tc_create_options){.size = offsetof(tc_create_options, threads), .weights_path = argv[1], .threads = -1};
  EXPECT(tc_model_create(&options, &model, NULL) == TC_OK);
  tc_model_destroy(model);
  struct {
    tc_create_options known;
    int64_t later;
  } longer = {{.size = sizeof longer, .weights_path = argv[1], .threads = 3}, 0};
  EXPECT(tc_model_create(&longer.known, &model, &error) == TC_OK && tc_model_threads(model) == 3);

  float x[3] = {1, 1, 1}, y[5] = {4, 5}, total[3], twice[2];
  tc_tensor in[2] = {tc_contiguous(x, TC_FLOAT32, 1, (int64_t[]){3}), tc_contiguous(y, TC_FLOAT32, 1, (int64_t[]){2})};
  tc_tensor out[2] = {{.data = total}, {.data = twice}};
  REFUSED(RUN(NULL), TC_ERROR_USAGE, "output 'total' has room for 0 bytes, but needs 12");
  EXPECT(tc_model_layout(in, 2, NULL, out, 2, &error) == TC_OK && out[1].bytes == 8 && out[1].shape[0] == 2);
  REFUSED(tc_model_run(NULL, in, 2, out, 2, NULL, &error), TC_ERROR_USAGE, "null");
  REFUSED(tc_model_run(model, NULL, 2, out, 2, NULL, &error), TC_ERROR_USAGE, "null");
  REFUSED(tc_model_run(model, in, 1, out, 2, NULL, &error), TC_ERROR_INPUT, "but the model takes 2: x, y");
  REFUSED(tc_model_run(model, in, 2, out, 1, NULL, &error), TC_ERROR_USAGE, "got 1 outputs");

#define SPOILED(field, value, code, text) \
  {                                       \
    __typeof__(field) before = field;     \
    field = value;                        \
    REFUSED(RUN(NULL), code, text);       \
    field = before;                       \
  }
  SPOILED(in[1].dtype, 99, TC_ERROR_INPUT, "an unknown dtype");
  SPOILED(in[1].dtype, 19, TC_ERROR_INPUT, "an unknown dtype");
  SPOILED(in[1].dtype, -1, TC_ERROR_INPUT, "an unknown dtype");
  SPOILED(in[1].rank, -1, TC_ERROR_INPUT, "rank -1");
  SPOILED(in[1].shape[0], -2, TC_ERROR_INPUT, "no tensor can have");
  SPOILED(in[1].shape[0], 101, TC_ERROR_INPUT, "must be from 1 to 100 (n)");
  SPOILED(in[1].strides[0], 2, TC_ERROR_INPUT, "has strides [2], but the model takes strides [1]");
  SPOILED(in[1].data, NULL, TC_ERROR_INPUT, "null");
  SPOILED(in[1].data, (char*)y + 1, TC_ERROR_INPUT, "aligned to 4");
  SPOILED(out[1].data, total + 1, TC_ERROR_USAGE, "shares memory with output 'total'");
  SPOILED(out[1].data, y + 1, TC_ERROR_USAGE, "shares memory with input 'y'");

  EXPECT(RUN(NULL) == TC_OK && tc_model_wait(model, &error) == TC_OK && error.message[0] == 0);
  EXPECT(total[0] == 12 && total[2] == 34 && twice[1] == 10);
  tc_run_options profiling = {.size = sizeof profiling, .profiler = note, .profiler_user = model};
  EXPECT(RUN(&profiling) == TC_OK && total[0] == 13 && profiled[1] == 1 && profiled[3] == 1);
  tc_run_options hooks = {.size = sizeof hooks, .launch_begin = begin, .launch_end = end, .launch_user = &hooked};
  twice[1] = 0;
  EXPECT(RUN(&hooks) == TC_OK && hooked == 3 && open_hooks == 0);
  hooks.size = offsetof(tc_run_options, launch_begin);
  EXPECT(RUN(&hooks) == TC_OK && hooked == 3);
  in[1].shape[0] = 1;
  EXPECT(tc_model_reset(model, &error) == TC_OK && RUN(NULL) == TC_OK && total[0] == 12 && out[1].shape[0] == 1);
  tc_model_destroy(model);
  return failures;
}
