// The C interface, on any device.
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/arrays.h"
#include "common/checks.h"
#include "common/device.h"
#include "common/hooks.h"
#include "common/host_memory.h"
#include "common/omitted_tensors.h"
#include "common/processor.h"

using namespace tc;

struct tc_model {
  tc_create_options options;
  pthread_mutex_t mutex;
  pid_t process;                 // in which `mutex` is valid; negated while a forked child is taking the instance over
  bool changing_state;           // a run or a reset is in progress
  bool state_is_partly_updated;  // the process forked during such a change
  Device* device;
  FileBytes weight_file;  // kept only where the device can read it in place
  FileBytes initial_state;
  char* device_weights;
  char* state;
  char* arena;
  int64_t arena_bytes;
  // Room for one run, so that a run allocates nothing. Inputs come first, then outputs.
  tc_tensor* tensors;  // the caller's, with memory from `omitted` for those that it leaves out
  OmittedTensor* omitted;
  tc_tensor* layouts;
  void** addresses;
  int64_t* byte_counts;
  int64_t* symbols;
  double* microseconds;
  int64_t* counts;
  tc_tensor* operands;
};

namespace {

constexpr int64_t kStateAlignment = 256;         // the initial state follows the weights in their file
constexpr int64_t kAlwaysCopiedBytes = 4 << 20;  // cheap to copy, and then nothing depends on the file

// Takes the fields that both the caller's version of a structure and ours have. The others stay zero.
template <class Options>
bool read_options(const Options* given, Options& options, tc_error* error) {
  options = {};
  if (!given) return true;
  if (given->size < sizeof given->size) return fail(error, TC_ERROR_USAGE, "set the options' `size` to their sizeof");
  memcpy(&options, given, given->size < sizeof options ? given->size : sizeof options);
  return true;
}

// Runs `action` with an error to fill, and turns its result into a status.
template <class Action>
tc_status with_status(tc_error* error, Action action) {
  tc_error ignored;
  if (!error) error = &ignored;
  if (!action(error)) return error->status;
  error->status = TC_OK;
  error->handle = 0;
  error->message[0] = '\0';
  error->key = error->node = "";
  return TC_OK;
}

void init_mutex(tc_model& model) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
  pthread_mutex_init(&model.mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

// A forked child has only the thread that forked, so the mutex may be held by one that will never release it. The
// child's first call takes the instance over, while any other thread of the child waits.
void take_over_if_forked(tc_model& model) {
  const pid_t self = getpid();
  for (pid_t owner; (owner = __atomic_load_n(&model.process, __ATOMIC_ACQUIRE)) != self;) {
    if (owner == -self ||
        !__atomic_compare_exchange_n(&model.process, &owner, -self, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      sched_yield();
      continue;
    }
    init_mutex(model);
    if (model.changing_state && program.info.state_bytes > 0) model.state_is_partly_updated = true;
    reset_after_fork(model.device);
    __atomic_store_n(&model.process, self, __ATOMIC_RELEASE);
  }
}

// Like `with_status`, but `action` holds the instance's mutex, and runs between the device's `enter` and `leave`.
template <class Action>
tc_status on_instance(tc_model* model, tc_error* error, Action action) {
  return with_status(error, [&](tc_error* error) {
    if (!model) return fail(error, TC_ERROR_USAGE, "the model is null");
    take_over_if_forked(*model);
    if (pthread_mutex_lock(&model->mutex) != 0) {
      return fail(error, TC_ERROR_USAGE, "a callback may not call the instance that it serves");
    }
    bool ok = enter(model->device, error);
    if (ok) {
      ok = action(error);
      leave(model->device);
    }
    pthread_mutex_unlock(&model->mutex);
    return ok;
  });
}

bool check_arena(int64_t bytes, tc_error* error) {
  return bytes >= 0 || fail(error, TC_ERROR_MEMORY, "the model's intermediate results are too large at these sizes");
}

// If the inputs' sizes are fixed, the arena is one of the device's reservations instead, and never grows.
bool arena_grows() { return program.bound_symbols > 0; }

bool grow_arena(tc_model& model, int64_t bytes, tc_error* error) {
  if (!check_arena(bytes, error)) return false;
  if (bytes <= model.arena_bytes) return true;
  // Sizes often creep up call by call, as a sequence does. Headroom keeps that from allocating every time.
  int64_t roomy = maximum(bytes, model.arena_bytes + model.arena_bytes / 2);
  char* old = model.arena;
  model.arena_bytes = 0;  // before the release, so that a fork at any moment leaves the child no stale arena
  model.arena = nullptr;
  if (old) release(model.device, old);
  for (int64_t attempt : {roomy, bytes}) {
    if ((model.arena = static_cast<char*>(allocate(model.device, attempt, error)))) {
      model.arena_bytes = attempt;
      return true;
    }
  }
  return false;
}

bool reset_state(tc_model& model, tc_error* error) {
  int64_t bytes = program.info.state_bytes;
  model.changing_state = true;
  const bool ok = bytes == 0 || upload(model.device, model.state, model.initial_state.data, bytes, error);
  model.changing_state = false;
  if (ok) model.state_is_partly_updated = false;
  return ok;
}

bool open_weights(tc_model& model, tc_error* error) {
  const tc_model_info& info = program.info;
  const tc_create_options& options = model.options;
  const int64_t state_start = (info.weight_bytes + kStateAlignment - 1) / kStateAlignment * kStateAlignment;
  const bool verify = info.weights_crc32 >= 0 && !(options.flags & TC_CREATE_NO_CHECKSUM);
  if (info.weight_bytes == 0 && info.state_bytes == 0) return true;
  WeightFile file;
  auto take = [&](int64_t start, int64_t bytes, FileBytes& part) {
    return file.take(start, bytes, (options.flags & TC_CREATE_COPY_WEIGHTS) || bytes <= kAlwaysCopiedBytes, part,
                     error);
  };
  return file.open(options.weights_path, options.weights_offset, state_start + info.state_bytes, error) &&
         (!verify || file.verify(static_cast<uint32_t>(info.weights_crc32), error)) &&
         take(0, info.weight_bytes, model.weight_file) && take(state_start, info.state_bytes, model.initial_state);
}

bool load_weights(tc_model& model, tc_error* error) {
  if (!open_weights(model, error)) return false;
  if (model.device_weights) {
    if (!upload(model.device, model.device_weights, model.weight_file.data, program.info.weight_bytes, error))
      return false;
    release_file_bytes(model.weight_file);
  }
  return reset_state(model, error);
}

bool set_up(tc_model& model, const tc_create_options* given, tc_error* error) {
  const tc_model_info& info = program.info;
  if (!check_processor(error) || !read_options(given, model.options, error)) return false;
  if (model.options.threads < 0 || model.options.weights_offset < 0) {
    return fail(error, TC_ERROR_USAGE, "neither `threads` nor `weights_offset` may be negative");
  }
  if (info.needs_fallback && !model.options.fallback) {
    return fail(error, TC_ERROR_CALLBACK, "the model has operators that run in PyTorch: set the `fallback` callback");
  }
  int tensors = info.input_count + info.output_count;
  bool ok = allocate_zeros(model.tensors, tensors, error) && allocate_zeros(model.omitted, tensors, error) &&
            allocate_zeros(model.layouts, tensors, error) && allocate_zeros(model.addresses, tensors, error) &&
            allocate_zeros(model.byte_counts, tensors, error) &&
            allocate_zeros(model.symbols, program.symbol_count, error) &&
            allocate_zeros(model.microseconds, info.launch_count, error) &&
            allocate_zeros(model.counts, info.launch_count, error) &&
            allocate_zeros(model.operands, program.most_operands, error);
  if (!ok) return false;
  model.arena_bytes = arena_grows() ? 0 : program.arena_bytes(model.symbols);
  if (!check_arena(model.arena_bytes, error)) return false;
  const bool weights_stay_on_host = strcmp(info.device, "cpu") == 0;
  const Reservation reservations[] = {{&model.device_weights, weights_stay_on_host ? 0 : info.weight_bytes},
                                      {&model.state, info.state_bytes},
                                      {&model.arena, model.arena_bytes}};
  model.device = open_device(model.options, reservations, error);
  if (!model.device || !enter(model.device, error)) return false;
  ok = load_weights(model, error);
  leave(model.device);
  model.options.weights_path = nullptr;  // the caller's string need not outlive this call
  return ok;
}

void describe_inputs(const int64_t* symbols, tc_tensor* inputs) {
  program.lay_out_inputs(symbols, inputs);
  for (int k = 0; k < program.info.input_count; ++k) {
    inputs[k].dtype = program.info.inputs[k].dtype;
    inputs[k].bytes = span_bytes(inputs[k]);
  }
}

void describe_outputs(const int64_t* symbols, tc_tensor* outputs, bool finished) {
  program.lay_out_outputs(symbols, outputs, finished);
  for (int k = 0; k < program.info.output_count; ++k) outputs[k].dtype = program.info.outputs[k].dtype;
}

// Writes the first `count` layouts to `to`, and leaves the `data` there alone.
void copy_layouts(const tc_tensor* layouts, int count, tc_tensor* to) {
  for (int k = 0; k < count; ++k) {
    void* data = to[k].data;
    to[k] = layouts[k];
    to[k].data = data;
  }
}

// Fills `model.tensors` with the whole call. Its layouts are in `model` already.
bool complete_call(tc_model& model, const tc_tensor* inputs, int input_count, const tc_tensor* outputs,
                   int output_count, tc_error* error) {
  auto use_own_memory = [&](int position) {
    model.tensors[position] = model.layouts[position];
    model.tensors[position].data = model.omitted[position].data;
  };
  for (int k = 0; k < program.info.input_count; ++k) {
    if (k < required_inputs() || (is_input_given(inputs, input_count, k) && inputs[k].data)) {
      model.tensors[k] = inputs[k];
      continue;
    }
    const int64_t value = program.input_defaults[k - required_inputs()];
    if (!reserve_input(model.device, model.omitted[k], model.layouts[k], value, error)) return false;
    use_own_memory(k);
  }
  for (int k = 0; k < program.info.output_count; ++k) {
    const int position = program.info.input_count + k;
    if (k < required_outputs() || (k < output_count && outputs[k].data)) {
      model.tensors[position] = outputs[k];
      continue;
    }
    if (!reserve_output(model.device, model.omitted[position], model.layouts[position].bytes, error)) return false;
    use_own_memory(position);
  }
  return true;
}

void report_profile(const tc_model& model, const tc_run_options& options) {
  for (int k = 0; k < program.info.launch_count; ++k) {
    if (model.counts[k] == 0) continue;
    options.profiler(options.profiler_user, k + 1, program.info.launch_keys[k], model.counts[k], model.microseconds[k]);
  }
}

// Runs a call that has passed its checks, and whose tensors, symbols and layouts are in `model`.
bool run_checked(tc_model& model, tc_tensor* outputs, int output_count, const tc_run_options& options,
                 tc_error* error) {
  const int first_output = program.info.input_count;
  for (int k = 0; k < first_output + program.info.output_count; ++k) {
    model.addresses[k] = model.tensors[k].data;
    model.byte_counts[k] = model.layouts[k].bytes;
  }
  Run run = {};
  run.device = model.device;
  run.options = &model.options;
  run.error = error;
  run.stream = options.stream;
  run.inputs = model.addresses;
  run.outputs = model.addresses + first_output;
  run.input_bytes = model.byte_counts;
  run.output_bytes = model.byte_counts + first_output;
  run.weights = model.device_weights ? model.device_weights : model.weight_file.data;
  run.state = model.state;
  run.arena = model.arena;
  run.symbols = model.symbols;
  run.should_stop = options.should_stop;
  run.should_stop_user = options.should_stop_user;
  const Hooks hooks = {options.launch_begin, options.launch_end, options.launch_user, model.operands};
  if (hooks.begin || hooks.end) run.hooks = &hooks;
  if (options.profiler) {
    memset(model.microseconds, 0, program.info.launch_count * sizeof(double));
    memset(model.counts, 0, program.info.launch_count * sizeof(int64_t));
    run.microseconds = model.microseconds;
    run.counts = model.counts;
  }
  model.changing_state = true;
  const bool executed = execute(model.device, run);
  model.changing_state = false;
  if (!executed) {
    // Leave nothing queued and no failure pending. A kernel's failure came first, so it is the one to report.
    tc_error earlier;
    if (!wait(model.device, &earlier) && earlier.handle != 0) *error = earlier;
    return false;
  }
  if ((options.profiler || (options.flags & TC_RUN_WAIT)) && !wait(model.device, error)) return false;
  tc_tensor* results = model.layouts + first_output;
  if (program.symbol_count > program.bound_symbols) describe_outputs(model.symbols, results, true);
  for (int k = 0; k < output_count; ++k) {
    outputs[k].dtype = results[k].dtype;
    outputs[k].rank = results[k].rank;
    memcpy(outputs[k].shape, results[k].shape, results[k].rank * sizeof(int64_t));
    memcpy(outputs[k].strides, results[k].strides, results[k].rank * sizeof(int64_t));
  }
  if (options.profiler) report_profile(model, options);
  return true;
}

bool check_copy(const void* to, const void* from, int64_t bytes, tc_error* error) {
  return bytes == 0 || (bytes > 0 && to && from) ||
         fail(error, TC_ERROR_USAGE, "a copy needs two pointers and a size that is not negative");
}

}  // namespace

int32_t tc_abi_version(void) { return TC_ABI_VERSION; }

const tc_model_info* tc_model_describe(void) { return &program.info; }

tc_status tc_model_layout(const tc_tensor* inputs, int32_t input_count, tc_tensor* layouts, tc_tensor* outputs,
                          int32_t output_count, tc_error* error) {
  return with_status(error, [&](tc_error* error) {
    int64_t* symbols = nullptr;
    tc_tensor* all = nullptr;  // the caller's arrays have no room for the tensors that it leaves out
    const bool ok = check_processor(error) && allocate_zeros(symbols, program.symbol_count, error) &&
                    allocate_zeros(all, maximum(program.info.input_count, program.info.output_count), error) &&
                    check_shapes(inputs, input_count, symbols, error) &&
                    (!outputs || check_output_count(output_count, error));
    if (ok && layouts) {
      describe_inputs(symbols, all);
      copy_layouts(all, input_count, layouts);
    }
    if (ok && outputs) {
      describe_outputs(symbols, all, false);
      copy_layouts(all, output_count, outputs);
    }
    free(symbols);
    free(all);
    return ok;
  });
}

tc_status tc_model_create(const tc_create_options* options, tc_model** created, tc_error* error) {
  return with_status(error, [&](tc_error* error) {
    if (!created) return fail(error, TC_ERROR_USAGE, "the place for the model is null");
    *created = nullptr;
    tc_model* model;
    if (!allocate_zeros(model, 1, error)) return false;
    init_mutex(*model);
    model->process = getpid();
    if (!set_up(*model, options, error)) {
      tc_model_destroy(model);
      return false;
    }
    *created = model;
    return true;
  });
}

void tc_model_destroy(tc_model* model) {
  if (!model) return;
  if (model->device) {
    on_instance(model, nullptr, [&](tc_error* error) {
      wait(model->device, error);
      if (arena_grows() && model->arena) release(model->device, model->arena);
      for (int k = 0; k < program.info.input_count + program.info.output_count; ++k) {
        release_omitted(model->device, model->omitted[k]);
      }
      return true;
    });
    close_device(model->device);
  }
  release_file_bytes(model->weight_file);
  release_file_bytes(model->initial_state);
  pthread_mutex_destroy(&model->mutex);
  for (void* data : Buffers{model->tensors, model->omitted, model->layouts, model->addresses, model->byte_counts,
                            model->symbols, model->microseconds, model->counts, model->operands, model}) {
    free(data);
  }
}

tc_status tc_model_run(tc_model* model, const tc_tensor* inputs, int32_t input_count, tc_tensor* outputs,
                       int32_t output_count, const tc_run_options* given, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) {
    tc_run_options options;
    if (!read_options(given, options, error) || !check_shapes(inputs, input_count, model->symbols, error)) return false;
    if (!check_output_count(output_count, error)) return false;
    if (output_count > 0 && !outputs) return fail(error, TC_ERROR_USAGE, "the array of outputs is null");
    if (model->state_is_partly_updated) {
      return fail(error, TC_ERROR_USAGE,
                  "this process was forked during a call of the model, so its state is partly updated: reset it first");
    }
    tc_tensor* output_layouts = model->layouts + program.info.input_count;
    describe_inputs(model->symbols, model->layouts);
    describe_outputs(model->symbols, output_layouts, false);
    return complete_call(*model, inputs, input_count, outputs, output_count, error) &&
           check_memory(model->tensors, model->layouts, model->tensors + program.info.input_count, output_layouts,
                        error) &&
           grow_arena(*model, program.arena_bytes(model->symbols), error) &&
           run_checked(*model, outputs, output_count, options, error);
  });
}

tc_status tc_model_wait(tc_model* model, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) { return wait(model->device, error); });
}

tc_status tc_model_reset(tc_model* model, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) { return reset_state(*model, error); });
}

int32_t tc_model_threads(tc_model* model) {
  int32_t threads = 0;
  on_instance(model, nullptr, [&](tc_error*) {
    threads = thread_count(model->device);
    return true;
  });
  return threads;
}

const char* tc_model_timing_method(tc_model* model) {
  const char* method = "";
  on_instance(model, nullptr, [&](tc_error*) {
    method = timing_method(model->device);
    return true;
  });
  return method;
}

tc_status tc_model_allocate(tc_model* model, int64_t bytes, void** data, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) {
    if (!data || bytes < 0) return fail(error, TC_ERROR_USAGE, "an allocation needs a size and a pointer to set");
    *data = allocate(model->device, maximum(bytes, 1), error);
    return *data != nullptr;
  });
}

void tc_model_free(tc_model* model, void* data) {
  on_instance(model, nullptr, [&](tc_error*) {
    if (data) release(model->device, data);
    return true;
  });
}

tc_status tc_model_upload(tc_model* model, void* device, const void* host, int64_t bytes, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) {
    return check_copy(device, host, bytes, error) && (bytes == 0 || upload(model->device, device, host, bytes, error));
  });
}

tc_status tc_model_download(tc_model* model, void* host, const void* device, int64_t bytes, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) {
    return check_copy(host, device, bytes, error) &&
           (bytes == 0 || download(model->device, host, device, bytes, error));
  });
}
