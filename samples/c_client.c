/* Runs any compiled model from C, on the CPU or on a GPU, and prints the start of each output.
 *
 *   tc build samples/mlp.py -o mlp.tc
 *   unzip mlp.tc -d mlp
 *   cc samples/c_client.c -I mlp mlp/model.so -o client
 *   ./client mlp/weights.bin [SIZE]
 *
 * Every dynamic dimension gets SIZE, 2 by default. float32 inputs hold 0, 0.125, 0.25 and so on; others hold zeros.
 */
#include <stdio.h>
#include <stdlib.h>

#include "tc_model.h"

static tc_error error;

static void check(tc_status status) {
  if (status == TC_OK) return;
  fprintf(stderr, "error %d: %s %s\n", (int)status, error.message, error.key);
  exit(1);
}

static void* zeros(size_t count, size_t size) {
  void* data = calloc(count + 1, size);
  if (!data) {
    perror("calloc");
    exit(1);
  }
  return data;
}

/* On the CPU, `data` could simply point at the caller's own memory. Allocating through the model suits every device. */
static void fill_input(tc_model* model, tc_tensor* input) {
  float* host = zeros(input->bytes, 1);
  for (int64_t k = 0; input->dtype == TC_FLOAT32 && k < input->bytes / 4; ++k) host[k] = (k % 16) / 8.0f;
  check(tc_model_allocate(model, input->bytes, &input->data, &error));
  check(tc_model_upload(model, input->data, host, input->bytes, &error));
  free(host);
}

static void print_output(tc_model* model, const char* name, const tc_tensor* output) {
  float first[8];
  int64_t count = 1;
  printf("%s [", name);
  for (int d = 0; d < output->rank; ++d) {
    printf(d ? ", %lld" : "%lld", (long long)output->shape[d]);
    if (output->strides[d] != 0 || output->shape[d] == 0) count *= output->shape[d];
  }
  printf("]");
  if (count > 8) count = 8;
  if (output->dtype != TC_FLOAT32) count = 0;
  check(tc_model_download(model, first, output->data, count * 4, &error));
  for (int64_t k = 0; k < count; ++k) printf(" %g", first[k]);
  printf("\n");
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    fprintf(stderr, "usage: %s weights.bin [SIZE]\n", argv[0]);
    return 2;
  }
  if (tc_abi_version() < TC_ABI_VERSION) {
    fprintf(stderr, "model.so is older than the header that this program was built with\n");
    return 1;
  }
  const tc_model_info* info = tc_model_describe();
  tc_create_options options = {.size = sizeof options, .weights_path = argv[1]};
  tc_model* model;
  check(tc_model_create(&options, &model, &error));

  /* Say which shapes the inputs will have. The model answers with the layout and size of every tensor. */
  tc_tensor* inputs = zeros(info->input_count, sizeof *inputs);
  tc_tensor* outputs = zeros(info->output_count, sizeof *outputs);
  for (int k = 0; k < info->input_count; ++k) {
    const tc_port* port = &info->inputs[k];
    inputs[k].dtype = port->dtype;
    inputs[k].rank = port->rank;
    for (int d = 0; d < port->rank; ++d) {
      inputs[k].shape[d] = port->shape[d] != TC_DYNAMIC ? port->shape[d] : argc == 3 ? atoll(argv[2]) : 2;
    }
  }
  check(tc_model_layout(inputs, info->input_count, inputs, outputs, info->output_count, &error));
  for (int k = 0; k < info->input_count; ++k) fill_input(model, &inputs[k]);
  for (int k = 0; k < info->output_count; ++k) {
    check(tc_model_allocate(model, outputs[k].bytes, &outputs[k].data, &error));
  }

  check(tc_model_run(model, inputs, info->input_count, outputs, info->output_count, NULL, &error));
  check(tc_model_wait(model, &error));
  for (int k = 0; k < info->output_count; ++k) print_output(model, info->outputs[k].name, &outputs[k]);

  for (int k = 0; k < info->input_count; ++k) tc_model_free(model, inputs[k].data);
  for (int k = 0; k < info->output_count; ++k) tc_model_free(model, outputs[k].data);
  tc_model_destroy(model);
  free(inputs);
  free(outputs);
  return 0;
}
