// Replaces the weights of running instances.
//
// The new blocks are prepared aside, while calls go on. Then calls are held back, those in progress finish, and the
// blocks are copied over the old ones. No address changes, so recorded CUDA graphs stay valid.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/arrays.h"
#include "common/instance.h"
#include "replace/preparer.h"

namespace tc {
namespace {

constexpr int kMicrosecondsBetweenTries = 50;

// Where a block lies, if that is in the host's memory. Otherwise it is null.
char* on_host(SharedWeights& weights, const StoredBlock& block) {
  if (block.offset >= state_start()) return weights.initial_state.data + block.offset - state_start();
  return weights.on_device ? nullptr : weights.on_host.data + block.offset;
}

bool read_old_bytes(tc_model& model, const StoredBlock& block, char* to, tc_error* error) {
  if (const char* from = on_host(*model.weights, block)) return memcpy(to, from, block.bytes) != nullptr;
  return on_instance(&model, error, [&](tc_error* error) {
           return download(model.device, to, model.weights->on_device + block.offset, block.bytes, error);
         }) == TC_OK;
}

// Leaves `staged[k]` null for a block that does not change.
bool stage(tc_model& model, const tc_named_tensor* tensors, int count, char** staged, tc_error* error) {
  const Preparation& preparation = *program.preparation;
  Preparer preparer;
  if (!preparer.open(tensors, count, model.options.threads, error) ||
      !preparer.check_complete(preparation.blocks, preparation.block_count, error)) {
    return false;
  }
  for (int k = 0; k < preparation.block_count; ++k) {
    const StoredBlock& block = preparation.blocks[k];
    if (!preparer.given(block)) continue;
    if (!(staged[k] = static_cast<char*>(allocate_host(block.bytes, error))) ||
        (preparer.missing(block) && !read_old_bytes(model, block, staged[k], error)) ||
        !preparer.prepare(block, staged[k], error)) {
      return false;
    }
  }
  return true;
}

void unlock_instances(SharedWeights& weights, const tc_model* end) {
  for (tc_model* model = weights.instances; model != end; model = model->next) pthread_mutex_unlock(&model->mutex);
  pthread_mutex_unlock(&weights.mutex);
}

// It holds no mutex while it waits, since a call in progress may need one: its hook may call another instance.
void lock_instances(SharedWeights& weights) {
  for (;; usleep(kMicrosecondsBetweenTries)) {
    pthread_mutex_lock(&weights.mutex);
    tc_model* model = weights.instances;
    for (; model; model = model->next) {
      take_over_if_forked(*model);
      if (pthread_mutex_trylock(&model->mutex) != 0) break;
    }
    if (!model) return;
    unlock_instances(weights, model);
  }
}

bool copy_in(tc_model& model, char* const* staged, tc_error* error) {
  SharedWeights& weights = *model.weights;
  for (const tc_model* other = weights.instances; other; other = other->next) {
    if (other->device && !finish_work(other->device, error)) return false;
  }
  weights.writing = true;
  bool ok = true;
  for (int k = 0; ok && k < program.preparation->block_count; ++k) {
    const StoredBlock& block = program.preparation->blocks[k];
    if (!staged[k]) continue;
    if (char* to = on_host(weights, block)) {
      memcpy(to, staged[k], block.bytes);
    } else {
      ok = upload(model.device, weights.on_device + block.offset, staged[k], block.bytes, error);
    }
  }
  weights.are_partly_replaced |= !ok;
  weights.writing = false;
  return ok;
}

bool commit(tc_model& model, char* const* staged, tc_error* error) {
  SharedWeights& weights = *model.weights;
  if (!make_writable(weights.on_host, error) || !make_writable(weights.initial_state, error)) return false;
  __atomic_store_n(&weights.holding_back, 1, __ATOMIC_RELAXED);
  lock_instances(weights);
  bool ok = enter(model.device, error);
  if (ok) {
    ok = copy_in(model, staged, error);
    leave(model.device);
  }
  __atomic_store_n(&weights.holding_back, 0, __ATOMIC_RELAXED);
  unlock_instances(weights, nullptr);
  return ok;
}

}  // namespace

bool load_named_weights(tc_model& model, const tc_named_tensor* tensors, int count, tc_error* error) {
  take_over_if_forked(model);
  if (is_inside_call(*model.weights)) {
    return fail(error, TC_ERROR_USAGE, "a callback may not replace the weights that its call is reading");
  }
  char** staged;
  if (!allocate_zeros(staged, program.preparation->block_count, error)) return false;
  pthread_mutex_lock(&model.weights->replacing);
  const bool ok = stage(model, tensors, count, staged, error) && commit(model, staged, error);
  pthread_mutex_unlock(&model.weights->replacing);
  for (int k = 0; k < program.preparation->block_count; ++k) free(staged[k]);
  free(staged);
  return ok;
}

}  // namespace tc
