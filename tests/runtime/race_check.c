/* Calls any CPU model of fixed sizes from several threads: race_check weights.bin POOL_THREADS CALLS
 *
 * Two callers share one instance, and a third makes and destroys instances of its own. Some calls follow a pause that
 * is long enough for the pool's workers to fall asleep. A call may fail a check of the model's, but in no other way.
 */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "tc_model.h"

enum { MOST_TENSORS = 8 };

static tc_create_options options;
static int calls;

static void check(tc_status status, const tc_error* error) {
  if (status == TC_OK || status == TC_ERROR_ASSERTION || status == TC_ERROR_INDEX) return;
  fprintf(stderr, "%s\n", error->message);
  exit(1);
}

static void call_repeatedly(tc_model* model, int count) {
  const tc_model_info* info = tc_model_describe();
  const struct timespec pause = {0, 2000000};
  tc_tensor tensors[MOST_TENSORS] = {{0}}, *outputs = tensors + info->input_count;
  tc_error error;
  for (int k = 0; k < info->input_count; ++k) {
    tensors[k] = tc_contiguous(NULL, info->inputs[k].dtype, info->inputs[k].rank, info->inputs[k].shape);
  }
  check(tc_model_layout(tensors, info->input_count, tensors, outputs, info->output_count, &error), &error);
  for (int k = 0; k < info->input_count + info->output_count; ++k) tensors[k].data = calloc(tensors[k].bytes + 1, 1);
  for (int call = 0; call < count; ++call) {
    if (call % 4 == 3) nanosleep(&pause, NULL);
    check(tc_model_run(model, tensors, info->input_count, outputs, info->output_count, NULL, &error), &error);
  }
  for (int k = 0; k < info->input_count + info->output_count; ++k) free(tensors[k].data);
}

static void* share(void* model) {
  call_repeatedly((tc_model*)model, calls);
  return NULL;
}

int main(int argc, char** argv) {
  pthread_t sharers[2];
  tc_model *shared, *own;
  tc_error error;
  if (argc != 4) return 2;
  options.size = sizeof options;
  options.weights_path = argv[1];
  options.threads = atoi(argv[2]);
  calls = atoi(argv[3]);
  check(tc_model_create(&options, &shared, &error), &error);
  for (int k = 0; k < 2; ++k) pthread_create(&sharers[k], NULL, share, shared);
  for (int round = 0; round < calls / 4; ++round) {
    check(tc_model_create(&options, &own, &error), &error);
    call_repeatedly(own, round % 3);
    tc_model_destroy(own);
  }
  for (int k = 0; k < 2; ++k) pthread_join(sharers[k], NULL);
  tc_model_destroy(shared);
  return 0;
}
