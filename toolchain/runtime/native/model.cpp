// The C interface, on any device.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "checks.h"
#include "device.h"
#include "hooks.h"
#include "host_memory.h"
#include "processor.h"

using namespace tc;

struct tc_model {
  tc_create_options options;
  pthread_mutex_t mutex;
  Device* device;
  FilePart weight_file;  // kept only where the device can read it in place
  FilePart initial_state;
  char* device_weights;
  char* state;
  char* arena;
  int64_t arena_bytes;
  // Room for one run, so that a run allocates nothing. Inputs come first, then outputs.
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

template <class T>
bool allocate_zeros(T*& array, size_t count, tc_error* error) {
  array = static_cast<T*>(calloc(count + 1, sizeof(T)));
  return array || fail(error, TC_ERROR_MEMORY, "out of memory");
}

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
tc_status reporting(tc_error* error, Action action) {
  tc_error unwanted;
  if (!error) error = &unwanted;
  if (!action(error)) return error->status;
  error->status = error->handle = error->message[0] = 0;
  error->key = error->node = "";
  return TC_OK;
}

// The same, alone on the instance and inside its device.
template <class Action>
tc_status on_instance(tc_model* model, tc_error* error, Action action) {
  return reporting(error, [&](tc_error* error) {
    if (!model) return fail(error, TC_ERROR_USAGE, "the model is null");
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

// If the inputs' sizes are fixed, the arena is one of the device's parts instead, and never grows.
bool arena_grows() { return program.bound_symbols > 0; }

bool grow_arena(tc_model& model, int64_t bytes, tc_error* error) {
  if (!check_arena(bytes, error)) return false;
  if (bytes <= model.arena_bytes) return true;
  if (model.arena) release(model.device, model.arena);
  // Sizes often creep up call by call, as a sequence does. Headroom keeps that from allocating every time.
  int64_t roomy = maximum(bytes, model.arena_bytes + model.arena_bytes / 2);
  model.arena = nullptr;
  model.arena_bytes = 0;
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
  return bytes == 0 || upload(model.device, model.state, model.initial_state.data, bytes, error);
}

bool open_weights(tc_model& model, tc_error* error) {
  const tc_model_info& info = program.info;
  const tc_create_options& options = model.options;
  const int64_t state_start = (info.weight_bytes + kStateAlignment - 1) / kStateAlignment * kStateAlignment;
  const bool verify = info.weights_crc32 >= 0 && !(options.flags & TC_CREATE_NO_CHECKSUM);
  if (info.weight_bytes == 0 && info.state_bytes == 0) return true;
  WeightFile file;
  auto take = [&](int64_t start, int64_t bytes, FilePart& part) {
    return file.take(start, bytes, (options.flags & TC_CREATE_COPY_WEIGHTS) || bytes <= kAlwaysCopiedBytes, part, error);
  };
  return file.open(options.weights_path, options.weights_offset, state_start + info.state_bytes, error) &&
         (!verify || file.verify(static_cast<uint32_t>(info.weights_crc32), error)) &&
         take(0, info.weight_bytes, model.weight_file) && take(state_start, info.state_bytes, model.initial_state);
}

bool load_weights(tc_model& model, tc_error* error) {
  if (!open_weights(model, error)) return false;
  if (model.device_weights) {
    if (!upload(model.device, model.device_weights, model.weight_file.data, program.info.weight_bytes, error)) return false;
    close_part(model.weight_file);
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
  bool ok = allocate_zeros(model.layouts, tensors, error) && allocate_zeros(model.addresses, tensors, error) &&
            allocate_zeros(model.byte_counts, tensors, error) &&
            allocate_zeros(model.symbols, program.symbol_count, error) &&
            allocate_zeros(model.microseconds, info.launch_count, error) &&
            allocate_zeros(model.counts, info.launch_count, error) &&
            allocate_zeros(model.operands, program.most_operands, error);
  if (!ok || !check_arena(model.arena_bytes = arena_grows() ? 0 : program.arena_bytes(model.symbols), error)) return false;
  const bool in_place = strcmp(info.device, "cpu") == 0;
  const Part parts[] = {{&model.device_weights, in_place ? 0 : info.weight_bytes},
                        {&model.state, info.state_bytes},
                        {&model.arena, model.arena_bytes}};
  if (!(model.device = open_device(model.options, parts, error)) || !enter(model.device, error)) return false;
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

bool check_output_count(int count, tc_error* error) {
  return count == program.info.output_count ||
         fail(error, TC_ERROR_USAGE, "got %d outputs, but the model has %d", count, program.info.output_count);
}

void report_profile(const tc_model& model, const tc_run_options& options) {
  for (int k = 0; k < program.info.launch_count; ++k) {
    if (model.counts[k] == 0) continue;
    options.profiler(options.profiler_user, k + 1, program.info.launch_keys[k], model.counts[k], model.microseconds[k]);
  }
}

// Runs a call that has passed its checks, and whose symbols and layouts are in `model`.
bool run_checked(tc_model& model, const tc_tensor* inputs, tc_tensor* outputs, const tc_run_options& options,
                 tc_error* error) {
  const int first_output = program.info.input_count, output_count = program.info.output_count;
  for (int k = 0; k < first_output + output_count; ++k) {
    model.addresses[k] = k < first_output ? inputs[k].data : outputs[k - first_output].data;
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
  const Hooks hooks = {options.launch_begin, options.launch_end, options.launch_user, model.operands};
  if (hooks.begin || hooks.end) run.hooks = &hooks;
  if (options.profiler) {
    run.microseconds = static_cast<double*>(memset(model.microseconds, 0, program.info.launch_count * sizeof(double)));
    run.counts = static_cast<int64_t*>(memset(model.counts, 0, program.info.launch_count * sizeof(int64_t)));
  }
  if (!execute(model.device, run)) {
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
  return reporting(error, [&](tc_error* error) {
    int64_t* symbols;
    if (!check_processor(error) || !allocate_zeros(symbols, program.symbol_count, error)) return false;
    bool ok = check_shapes(inputs, input_count, symbols, error) &&
              (!outputs || check_output_count(output_count, error));
    if (ok && layouts) describe_inputs(symbols, layouts);
    if (ok && outputs) describe_outputs(symbols, outputs, false);
    free(symbols);
    return ok;
  });
}

tc_status tc_model_create(const tc_create_options* options, tc_model** created, tc_error* error) {
  return reporting(error, [&](tc_error* error) {
    if (!created) return fail(error, TC_ERROR_USAGE, "the place for the model is null");
    *created = nullptr;
    tc_model* model;
    if (!allocate_zeros(model, 0, error)) return false;
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&model->mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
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
      return true;
    });
    close_device(model->device);
  }
  close_part(model->weight_file);
  close_part(model->initial_state);
  pthread_mutex_destroy(&model->mutex);
  for (void* data : Buffers{model->layouts, model->addresses, model->byte_counts, model->symbols, model->microseconds,
                            model->counts, model->operands, model}) {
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
    tc_tensor* output_layouts = model->layouts + input_count;
    describe_inputs(model->symbols, model->layouts);
    describe_outputs(model->symbols, output_layouts, false);
    return check_memory(inputs, model->layouts, outputs, output_layouts, error) &&
           grow_arena(*model, program.arena_bytes(model->symbols), error) &&
           run_checked(*model, inputs, outputs, options, error);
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
