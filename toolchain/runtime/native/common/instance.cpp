// The C interface's calls that make and destroy instances.
#include "common/instance.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/arrays.h"
#include "common/processor.h"

namespace tc {
namespace {

constexpr int64_t kStateAlignment = 256;
constexpr int64_t kAlwaysCopiedBytes = 4 << 20;  // cheap to copy, and then nothing depends on the file
constexpr int kMicrosecondsHeldBack = 50;

// Calls `repair` once in each new process, before any of its threads returns from here.
template <class Repair>
void once_after_fork(pid_t& process, pid_t self, Repair repair) {
  for (pid_t owner; (owner = __atomic_load_n(&process, __ATOMIC_ACQUIRE)) != self;) {
    if (owner == -self ||
        !__atomic_compare_exchange_n(&process, &owner, -self, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      sched_yield();
      continue;
    }
    repair();
    __atomic_store_n(&process, self, __ATOMIC_RELEASE);
  }
}

// If the inputs' sizes are fixed, the arena is one of the device's reservations instead, and never grows.
bool arena_grows() {
  for (int k = 0; k < program.info.function_count; ++k) {
    if (program.functions[k].bound_symbols > 0) return true;
  }
  return false;
}

bool allocate_room(tc_model& model, tc_error* error) {
  const tc_model_info& info = program.info;
  int64_t symbols = 0;
  for (int k = 0; k < info.function_count; ++k) {
    const Function& function = program.functions[k];
    model.most_tensors = maximum(model.most_tensors, function.info.input_count + function.info.output_count);
    symbols = maximum(symbols, function.symbol_count);
  }
  const int tensors = model.most_tensors;
  return allocate_zeros(model.tensors, tensors, error) &&
         allocate_zeros(model.omitted, tensors * info.function_count, error) &&
         allocate_zeros(model.layouts, tensors, error) && allocate_zeros(model.addresses, tensors, error) &&
         allocate_zeros(model.byte_counts, tensors, error) && allocate_zeros(model.symbols, symbols, error) &&
         allocate_zeros(model.microseconds, info.launch_count, error) &&
         allocate_zeros(model.counts, info.launch_count, error) &&
         allocate_zeros(model.operands, program.most_operands, error);
}

// Opens the instance's device, with `weight_bytes` of its memory for the weights.
bool open_instance(tc_model& model, int64_t weight_bytes, tc_error* error) {
  if (model.options.threads < 0 || model.options.weights_offset < 0) {
    return fail(error, TC_ERROR_USAGE, "neither `threads` nor `weights_offset` may be negative");
  }
  if (program.info.needs_fallback && !model.options.fallback) {
    return fail(error, TC_ERROR_CALLBACK, "the model has operators that run in PyTorch: set the `fallback` callback");
  }
  if (!allocate_room(model, error)) return false;
  for (int k = 0; !arena_grows() && k < program.info.function_count; ++k) {
    const int64_t bytes = program.functions[k].arena_bytes(model.symbols);
    if (!check_arena(bytes, error)) return false;
    model.arena_bytes = maximum(model.arena_bytes, bytes);
  }
  const Reservation reservations[] = {{&model.weights->on_device, weight_bytes},
                                      {&model.state, program.info.state_bytes},
                                      {&model.arena, model.arena_bytes}};
  model.device = open_device(model.options, reservations, error);
  if (weight_bytes > 0) model.weights->owner = model.device;
  return model.device != nullptr;
}

bool read_weights(tc_model& model, tc_error* error) {
  const tc_model_info& info = program.info;
  const tc_create_options& options = model.options;
  SharedWeights& weights = *model.weights;
  if (info.weight_bytes == 0 && stored_state_bytes() == 0) return true;
  WeightFile file;
  auto take = [&](int64_t start, int64_t bytes, FileBytes& part) {
    const bool copy = (options.flags & TC_CREATE_COPY_WEIGHTS) || bytes <= kAlwaysCopiedBytes;
    return file.take(start, bytes, copy, part, error);
  };
  auto read = [](void* file, char* to, int64_t start, int64_t bytes, tc_error* error) {
    return static_cast<WeightFile*>(file)->read_checked(to, start, bytes, error);
  };
  const int64_t crc32 = options.flags & TC_CREATE_NO_CHECKSUM ? -1 : info.weights_crc32;
  return file.open(options.weights_path, options.weights_offset, state_start() + stored_state_bytes(), crc32, error) &&
         (!weights.on_device ||
          upload_in_pieces(model.device, weights.on_device, info.weight_bytes, read, &file, error)) &&
         file.verify(error) && (weights.on_device || take(0, info.weight_bytes, weights.on_host)) &&
         take(state_start(), stored_state_bytes(), weights.initial_state);
}

// Makes an instance of these weights, or of new ones if they are null, and has `set_up` finish it.
template <class SetUp>
tc_status create(SharedWeights* weights, tc_model** created, tc_error* error, SetUp set_up) {
  return with_status(error, [&](tc_error* error) {
    if (!created) return fail(error, TC_ERROR_USAGE, "the place for the model is null");
    *created = nullptr;
    tc_model* model;
    if (!check_processor(error) || !allocate_zeros(model, 1, error)) return false;
    model->process = getpid();
    if (!weights) {
      if (!allocate_zeros(weights, 1, error)) {
        free(model);
        return false;
      }
      init_mutex(weights->mutex);
      init_mutex(weights->replacing);
      weights->process = model->process;
    }
    init_mutex(model->mutex);
    model->weights = weights;
    pthread_mutex_lock(&model->mutex);  // so that a replacement does not use it before it has a device
    pthread_mutex_lock(&weights->mutex);
    model->next = weights->instances;
    weights->instances = model;
    pthread_mutex_unlock(&weights->mutex);
    const bool ok = set_up(*model, error);
    model->options.weights_path = nullptr;  // the caller's string need not outlive this call
    pthread_mutex_unlock(&model->mutex);
    if (ok) *created = model;
    if (!ok) tc_model_destroy(model);
    return ok;
  });
}

template <class Action>
bool on_device(tc_model& model, tc_error* error, Action action) {
  if (!enter(model.device, error)) return false;
  const bool ok = action();
  leave(model.device);
  return ok;
}

// Takes the instance off the list, and frees the weights if it was the last.
void leave_weights(tc_model& model) {
  SharedWeights* const weights = model.weights;
  pthread_mutex_lock(&weights->mutex);
  tc_model** link = &weights->instances;
  while (*link != &model) link = &(*link)->next;
  *link = model.next;
  const bool was_last = !weights->instances, is_owner = model.device == weights->owner;
  pthread_mutex_unlock(&weights->mutex);
  if (model.device && !is_owner) close_device(model.device);
  if (!was_last) return;
  if (weights->owner) close_device(weights->owner);
  release_file_bytes(weights->on_host);
  release_file_bytes(weights->initial_state);
  pthread_mutex_destroy(&weights->mutex);
  pthread_mutex_destroy(&weights->replacing);
  free(weights);
}

}  // namespace

int64_t state_start() { return (program.info.weight_bytes + kStateAlignment - 1) / kStateAlignment * kStateAlignment; }

int64_t stored_state_bytes() { return program.info.state_bytes - program.blank_state_bytes; }

void init_mutex(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
  pthread_mutex_init(&mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

void take_over_if_forked(tc_model& model) {
  const pid_t self = getpid();
  once_after_fork(model.process, self, [&] {
    SharedWeights& weights = *model.weights;
    once_after_fork(weights.process, self, [&] {
      init_mutex(weights.mutex);
      init_mutex(weights.replacing);
      weights.holding_back = 0;
      weights.are_partly_replaced |= weights.writing;
    });
    init_mutex(model.mutex);
    model.caller = 0;
    if (model.changing_state && program.info.state_bytes > 0) model.state_is_partly_updated = true;
    if (model.device) reset_after_fork(model.device);
  });
}

bool is_inside_call(SharedWeights& weights) {
  pthread_mutex_lock(&weights.mutex);
  const tc_model* model = weights.instances;
  while (model && __atomic_load_n(&model->caller, __ATOMIC_RELAXED) != pthread_self()) model = model->next;
  pthread_mutex_unlock(&weights.mutex);
  return model != nullptr;
}

bool begin_call(tc_model* model, tc_error* error) {
  if (!model) return fail(error, TC_ERROR_USAGE, "the model is null");
  take_over_if_forked(*model);
  SharedWeights& weights = *model->weights;
  while (__atomic_load_n(&weights.holding_back, __ATOMIC_RELAXED) && !is_inside_call(weights)) {
    usleep(kMicrosecondsHeldBack);
  }
  if (pthread_mutex_lock(&model->mutex) != 0) {
    return fail(error, TC_ERROR_USAGE, "a callback may not call the instance that it serves");
  }
  if (!enter(model->device, error)) {
    pthread_mutex_unlock(&model->mutex);
    return false;
  }
  __atomic_store_n(&model->caller, pthread_self(), __ATOMIC_RELAXED);
  return true;
}

void end_call(tc_model& model) {
  __atomic_store_n(&model.caller, pthread_t{}, __ATOMIC_RELAXED);
  leave(model.device);
  pthread_mutex_unlock(&model.mutex);
}

bool check_arena(int64_t bytes, tc_error* error) {
  return bytes >= 0 || fail(error, TC_ERROR_MEMORY, "the model's intermediate results are too large at these sizes");
}

}  // namespace tc

using namespace tc;

tc_status tc_model_create(const tc_create_options* options, tc_model** created, tc_error* error) {
  return create(nullptr, created, error, [&](tc_model& model, tc_error* error) {
    const bool stay_on_host = strcmp(program.info.device, "cpu") == 0;
    return read_options(options, model.options, error) &&
           open_instance(model, stay_on_host ? 0 : program.info.weight_bytes, error) &&
           on_device(model, error, [&] { return read_weights(model, error) && reset_state(model, error); });
  });
}

tc_status tc_model_create_instance(tc_model* first, const tc_create_options* options, tc_model** created,
                                   tc_error* error) {
  if (!first)
    return with_status(error, [](tc_error* error) { return fail(error, TC_ERROR_USAGE, "the model is null"); });
  take_over_if_forked(*first);
  return create(first->weights, created, error, [&](tc_model& model, tc_error* error) {
    model.options = first->options;
    if (options && !read_options(options, model.options, error)) return false;
    model.options.device_index = first->options.device_index;
    return open_instance(model, 0, error) && on_device(model, error, [&] { return reset_state(model, error); });
  });
}

void tc_model_destroy(tc_model* model) {
  if (!model) return;
  if (model->device) {
    on_instance(model, nullptr, [&](tc_error* error) {
      wait(model->device, error);
      if (arena_grows() && model->arena) release(model->device, model->arena);
      for (int k = 0; k < model->most_tensors * program.info.function_count; ++k) {
        release_omitted(model->device, model->omitted[k]);
      }
      return true;
    });
  }
  leave_weights(*model);
  pthread_mutex_destroy(&model->mutex);
  for (void* data : Buffers{model->tensors, model->omitted, model->layouts, model->addresses, model->byte_counts,
                            model->symbols, model->microseconds, model->counts, model->operands, model}) {
    free(data);
  }
}
