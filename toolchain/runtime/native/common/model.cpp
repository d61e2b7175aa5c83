// The C interface's calls that describe and run a model's functions, on any device.
#include <stdlib.h>
#include <string.h>

#include "common/arrays.h"
#include "common/checks.h"
#include "common/hooks.h"
#include "common/instance.h"
#include "common/preparation.h"
#include "common/processor.h"

using namespace tc;

namespace {

bool check_function(int32_t function, tc_error* error) {
  return tc_model_describe_function(function) ||
         fail(error, TC_ERROR_USAGE, "there is no function %d: the model has %d", function,
              program.info.function_count);
}

bool check_replaceable(tc_error* error) {
  return program.preparation ||
         fail(error, TC_ERROR_USAGE, "the weights are fixed: build the model with --replaceable");
}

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

void describe_inputs(const Function& function, const int64_t* symbols, tc_tensor* inputs) {
  function.lay_out_inputs(symbols, inputs);
  for (int k = 0; k < function.info.input_count; ++k) {
    inputs[k].dtype = function.info.inputs[k].dtype;
    inputs[k].bytes = span_bytes(inputs[k]);
  }
}

void describe_outputs(const Function& function, const int64_t* symbols, tc_tensor* outputs, bool finished) {
  function.lay_out_outputs(symbols, outputs, finished);
  for (int k = 0; k < function.info.output_count; ++k) outputs[k].dtype = function.info.outputs[k].dtype;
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
bool complete_call(tc_model& model, const Function& function, const tc_tensor* inputs, int input_count,
                   const tc_tensor* outputs, int output_count, tc_error* error) {
  OmittedTensor* const omitted = model.omitted + (&function - program.functions) * model.most_tensors;
  auto use_own_memory = [&](int position) {
    model.tensors[position] = model.layouts[position];
    model.tensors[position].data = omitted[position].data;
  };
  for (int k = 0; k < function.info.input_count; ++k) {
    if (k < required_inputs(function) || (is_input_given(function, inputs, input_count, k) && inputs[k].data)) {
      model.tensors[k] = inputs[k];
      continue;
    }
    const int64_t value = function.input_defaults[k - required_inputs(function)];
    if (!reserve_input(model.device, omitted[k], model.layouts[k], value, error)) return false;
    use_own_memory(k);
  }
  for (int k = 0; k < function.info.output_count; ++k) {
    const int position = function.info.input_count + k;
    if (k < required_outputs(function) || (k < output_count && outputs[k].data)) {
      model.tensors[position] = outputs[k];
      continue;
    }
    if (!reserve_output(model.device, omitted[position], model.layouts[position].bytes, error)) return false;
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
bool run_checked(tc_model& model, const Function& function, tc_tensor* outputs, int output_count,
                 const tc_run_options& options, tc_error* error) {
  const int first_output = function.info.input_count;
  for (int k = 0; k < first_output + function.info.output_count; ++k) {
    model.addresses[k] = model.tensors[k].data;
    model.byte_counts[k] = model.layouts[k].bytes;
  }
  Run run = {};
  run.function = &function;
  run.device = model.device;
  run.options = &model.options;
  run.error = error;
  run.stream = options.stream;
  run.inputs = model.addresses;
  run.outputs = model.addresses + first_output;
  run.input_bytes = model.byte_counts;
  run.output_bytes = model.byte_counts + first_output;
  run.weights = model.weights->data();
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
  if (function.symbol_count > function.bound_symbols) describe_outputs(function, model.symbols, results, true);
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

const tc_model_info* tc_model_describe_function(int32_t function) {
  return function >= 0 && function < program.info.function_count ? &program.functions[function].info : nullptr;
}

int32_t tc_model_find_function(const char* name) {
  for (int k = 0; name && k < program.info.function_count; ++k) {
    if (strcmp(program.functions[k].info.name, name) == 0) return k;
  }
  return -1;
}

tc_status tc_model_layout(const tc_tensor* inputs, int32_t input_count, tc_tensor* layouts, tc_tensor* outputs,
                          int32_t output_count, tc_error* error) {
  return tc_model_layout_function(0, inputs, input_count, layouts, outputs, output_count, error);
}

tc_status tc_model_layout_function(int32_t number, const tc_tensor* inputs, int32_t input_count, tc_tensor* layouts,
                                   tc_tensor* outputs, int32_t output_count, tc_error* error) {
  return with_status(error, [&](tc_error* error) {
    if (!check_function(number, error)) return false;
    const Function& function = program.functions[number];
    int64_t* symbols = nullptr;
    tc_tensor* all = nullptr;  // the caller's arrays have no room for the tensors that it leaves out
    const bool ok = check_processor(error) && allocate_zeros(symbols, function.symbol_count, error) &&
                    allocate_zeros(all, maximum(function.info.input_count, function.info.output_count), error) &&
                    check_shapes(function, inputs, input_count, symbols, error) &&
                    (!outputs || check_output_count(function, output_count, error));
    if (ok && layouts) {
      describe_inputs(function, symbols, all);
      copy_layouts(all, input_count, layouts);
    }
    if (ok && outputs) {
      describe_outputs(function, symbols, all, false);
      copy_layouts(all, output_count, outputs);
    }
    free(symbols);
    free(all);
    return ok;
  });
}

tc_status tc_model_run(tc_model* model, const tc_tensor* inputs, int32_t input_count, tc_tensor* outputs,
                       int32_t output_count, const tc_run_options* options, tc_error* error) {
  return tc_model_run_function(model, 0, inputs, input_count, outputs, output_count, options, error);
}

tc_status tc_model_run_function(tc_model* model, int32_t number, const tc_tensor* inputs, int32_t input_count,
                                tc_tensor* outputs, int32_t output_count, const tc_run_options* given,
                                tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) {
    if (!check_function(number, error)) return false;
    const Function& function = program.functions[number];
    tc_run_options options;
    if (!read_options(given, options, error) || !check_shapes(function, inputs, input_count, model->symbols, error))
      return false;
    if (!check_output_count(function, output_count, error)) return false;
    if (output_count > 0 && !outputs) return fail(error, TC_ERROR_USAGE, "the array of outputs is null");
    if (model->state_is_partly_updated) {
      return fail(error, TC_ERROR_USAGE,
                  "this process was forked during a call of the model, so its state is partly updated: reset it first");
    }
    if (model->weights->are_partly_replaced) {
      return fail(error, TC_ERROR_WEIGHTS,
                  "a fork or a failed copy left the weights partly replaced: load the model again");
    }
    tc_tensor* output_layouts = model->layouts + function.info.input_count;
    describe_inputs(function, model->symbols, model->layouts);
    describe_outputs(function, model->symbols, output_layouts, false);
    return complete_call(*model, function, inputs, input_count, outputs, output_count, error) &&
           check_memory(function, model->tensors, model->layouts, model->tensors + function.info.input_count,
                        output_layouts, error) &&
           grow_arena(*model, function.arena_bytes(model->symbols), error) &&
           run_checked(*model, function, outputs, output_count, options, error);
  });
}

tc_status tc_model_wait(tc_model* model, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) { return wait(model->device, error); });
}

tc_status tc_model_load_weights(tc_model* model, const tc_named_tensor* tensors, int32_t count, tc_error* error) {
  return with_status(error, [&](tc_error* error) {
    if (!model) return fail(error, TC_ERROR_USAGE, "the model is null");
    return check_replaceable(error) && program.preparation->load(*model, tensors, count, error);
  });
}

tc_status tc_model_prepare_block(int32_t block, const tc_named_tensor* tensors, int32_t count, void* data,
                                 tc_error* error) {
  return with_status(error, [&](tc_error* error) {
    return check_replaceable(error) &&
           program.preparation->prepare(block, tensors, count, static_cast<char*>(data), error);
  });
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
