/* Generates greedily from token ids, on the CPU or on a GPU, and prints the new ids. The prompt and the new tokens
 * must fit the model's context.
 *
 *   tc build hf:openai-community/gpt2 --task generate -o gpt2.tc
 *   unzip gpt2.tc -d gpt2
 *   cc samples/generate.c -I gpt2 gpt2/model.so -o generate
 *   ./generate gpt2/weights.bin 20 15496 11 616 3290
 */
#include <stdio.h>
#include <stdlib.h>

#include "tc_model.h"

static tc_error error;
static tc_model* model;

static void check(tc_status status) {
  if (status == TC_OK) return;
  fprintf(stderr, "error %d: %s %s\n", (int)status, error.message, error.key);
  exit(1);
}

/* An int64 tensor on the device, with one element. */
static tc_tensor single(int32_t rank) {
  const int64_t ones[] = {1, 1};
  tc_tensor tensor = tc_contiguous(NULL, TC_INT64, rank, ones);
  check(tc_model_allocate(model, sizeof(int64_t), &tensor.data, &error));
  return tensor;
}

/* Runs a function that has one output. That is allocated at the first call. */
static void call(const char* name, const tc_tensor* inputs, int32_t count, tc_tensor* output) {
  const int32_t function = tc_model_find_function(name);
  if (!output->data) {
    check(tc_model_layout_function(function, inputs, count, NULL, output, 1, &error));
    check(tc_model_allocate(model, output->bytes, &output->data, &error));
  }
  check(tc_model_run_function(model, function, inputs, count, output, 1, NULL, &error));
}

int main(int argc, char** argv) {
  if (argc < 4) {
    fprintf(stderr, "usage: %s weights.bin NEW_TOKENS ID...\n", argv[0]);
    return 2;
  }
  if (tc_model_find_function("encode") >= 0) {
    fprintf(stderr, "this sample is for models with no encoder\n");
    return 2;
  }
  tc_create_options options = {.size = sizeof options, .weights_path = argv[1]};
  check(tc_model_create(&options, &model, &error));
  tc_tensor prompt[] = {single(2), single(0)}, prompt_logits = {0}, logits = {0}, chosen = {0};

  /* Every model takes one token a call. Most take up to 512, which is far quicker for a long prompt. */
  for (int64_t start = 0; start < argc - 3; ++start) {
    const int64_t id = atoll(argv[3 + start]);
    check(tc_model_upload(model, prompt[0].data, &id, sizeof id, &error));
    check(tc_model_upload(model, prompt[1].data, &start, sizeof start, &error));
    call("prefill", prompt, 2, &prompt_logits);
  }
  for (int64_t step = 0, token = 0; step < atoll(argv[2]); ++step) {
    if (step > 0) call("decode", NULL, 0, &logits);
    call("greedy", NULL, 0, &chosen);
    check(tc_model_wait(model, &error));
    check(tc_model_download(model, &token, chosen.data, sizeof token, &error));
    if (token < 0) break; /* the last one was a stop token */
    printf(step ? " %lld" : "%lld", (long long)token);
  }
  printf("\n");

  void* blocks[] = {prompt[0].data, prompt[1].data, prompt_logits.data, logits.data, chosen.data};
  for (size_t k = 0; k < sizeof blocks / sizeof *blocks; ++k) tc_model_free(model, blocks[k]);
  tc_model_destroy(model);
  return 0;
}
