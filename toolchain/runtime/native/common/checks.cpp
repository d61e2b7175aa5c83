#include "common/checks.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

namespace tc {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 48;  // far beyond any memory, and far from overflow

struct DTypeInfo {
  const char* name;
  int bytes;
  int parts = 1;  // a complex number has two, and is aligned as one of them is
};

constexpr DTypeInfo kDTypes[] = {
    {"an unknown dtype", 0}, {"bool", 1},           {"uint8", 1},         {"uint16", 2},     {"uint32", 4},
    {"uint64", 8},           {"int8", 1},           {"int16", 2},         {"int32", 4},      {"int64", 8},
    {"float16", 2},          {"bfloat16", 2},       {"float32", 4},       {"float64", 8},    {"complex32", 4, 2},
    {"complex64", 8, 2},     {"complex128", 16, 2}, {"float8_e4m3fn", 1}, {"float8_e5m2", 1}};

const DTypeInfo& dtype_info(tc_dtype dtype) { return kDTypes[dtype >= TC_BOOL && dtype <= TC_FLOAT8_E5M2 ? dtype : 0]; }

// A message under construction. What does not fit is dropped.
struct Text {
  char chars[sizeof(tc_error::message)] = "";

  __attribute__((format(printf, 2, 3))) Text& add(const char* format, ...) {
    size_t used = strlen(chars);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(chars + used, sizeof chars - used, format, arguments);
    va_end(arguments);
    return *this;
  }

  Text& add_list(const int64_t* values, int count, const char* dynamic = "-1") {
    add("[");
    for (int d = 0; d < count; ++d) {
      if (d) add(", ");
      if (values[d] == TC_DYNAMIC) {
        add("%s", dynamic);
      } else {
        add("%lld", (long long)values[d]);
      }
    }
    return add("]");
  }

  Text& add_values(const Function& function, const int64_t* symbols, std::initializer_list<int> involved) {
    const char* separator = "";
    for (int k : involved) {
      add("%s%s = %lld", separator, function.symbols[k].name, (long long)symbols[k]);
      separator = ", ";
    }
    return *this;
  }

  Text& add_range(int64_t lo, int64_t hi) {
    if (hi == INT64_MAX) return add("at least %lld", (long long)lo);
    if (lo == INT64_MIN) return add("at most %lld", (long long)hi);
    return add("from %lld to %lld", (long long)lo, (long long)hi);
  }

  Text& add_input(const Function& function, const tc_tensor* inputs, int input) {
    add("input '%s' has shape ", function.info.inputs[input].name);
    return add_list(inputs[input].shape, inputs[input].rank);
  }

  bool raise(tc_error* error, tc_status status) const { return fail(error, status, "%s", chars); }
};

bool check_type(const Function& function, const tc_tensor* inputs, int input, tc_error* error) {
  const tc_tensor& tensor = inputs[input];
  const tc_port& port = function.info.inputs[input];
  if (tensor.dtype != port.dtype) {
    return fail(error, TC_ERROR_INPUT, "input '%s' has dtype %s, but the model takes %s", port.name,
                dtype_info(tensor.dtype).name, dtype_info(port.dtype).name);
  }
  if (tensor.rank != port.rank) {
    Text text;
    text.add("input '%s' has rank %d", port.name, tensor.rank);
    if (tensor.rank >= 0 && tensor.rank <= TC_MAX_RANK) text.add(" and shape ").add_list(tensor.shape, tensor.rank);
    text.add(", but the model takes rank %d and shape ", port.rank).add_list(port.shape, port.rank, "?");
    return text.raise(error, TC_ERROR_INPUT);
  }
  int64_t elements = 1;
  for (int d = 0; d < tensor.rank; ++d) {
    int64_t size = tensor.shape[d];
    if (size < 0 || __builtin_mul_overflow(elements, size ? size : 1, &elements) || elements > kMostElements) {
      return Text().add_input(function, inputs, input).add(", which no tensor can have").raise(error, TC_ERROR_INPUT);
    }
  }
  return true;
}

bool check_address(const tc_tensor& tensor, const tc_tensor& layout, const char* role, const char* name,
                   tc_status status, tc_error* error) {
  if (layout.bytes == 0) return true;
  if (!tensor.data) return fail(error, status, "%s '%s' has no data: its pointer is null", role, name);
  int64_t alignment = element_bytes(layout.dtype) / dtype_info(layout.dtype).parts;
  if (strcmp(program.info.device, "cpu") != 0) alignment = 16;
  if (reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0) return true;
  return fail(error, status, "%s '%s' must be aligned to %lld bytes", role, name, (long long)alignment);
}

bool check_strides(const tc_tensor& tensor, const tc_tensor& layout, const char* name, tc_error* error) {
  for (int d = 0; d < layout.rank && layout.bytes > 0; ++d) {
    if (layout.shape[d] == 1 || tensor.strides[d] == layout.strides[d]) continue;
    Text text;
    text.add("input '%s' has strides ", name).add_list(tensor.strides, layout.rank);
    text.add(", but the model takes strides ").add_list(layout.strides, layout.rank);
    return text.raise(error, TC_ERROR_INPUT);
  }
  return true;
}

bool overlap(const tc_tensor& a, int64_t a_bytes, const tc_tensor& b, int64_t b_bytes) {
  uintptr_t a_start = reinterpret_cast<uintptr_t>(a.data), b_start = reinterpret_cast<uintptr_t>(b.data);
  return a_bytes > 0 && b_bytes > 0 && a_start < b_start + b_bytes && b_start < a_start + a_bytes;
}

}  // namespace

int64_t element_bytes(tc_dtype dtype) { return dtype_info(dtype).bytes; }

int64_t span_bytes(const tc_tensor& tensor) {
  int64_t reach = 1;
  for (int d = 0; d < tensor.rank; ++d) {
    if (tensor.shape[d] == 0) return 0;
    reach += (tensor.shape[d] - 1) * tensor.strides[d];
  }
  return reach * element_bytes(tensor.dtype);
}

int required_inputs(const Function& function) { return function.info.input_count - function.info.optional_input_count; }

int required_outputs(const Function& function) {
  return function.info.output_count - function.info.optional_output_count;
}

bool is_input_given(const Function& function, const tc_tensor* inputs, int input_count, int input) {
  return input < required_inputs(function) || (input < input_count && inputs[input].dtype != 0);
}

bool check_output_count(const Function& function, int count, tc_error* error) {
  if (count >= required_outputs(function) && count <= function.info.output_count) return true;
  Text text;
  text.add("got %d outputs, but the model has %d", count, function.info.output_count);
  if (function.info.optional_output_count > 0) text.add(", of which %d are required", required_outputs(function));
  return text.raise(error, TC_ERROR_USAGE);
}

bool check_shapes(const Function& function, const tc_tensor* inputs, int input_count, int64_t* symbols,
                  tc_error* error) {
  const tc_model_info& info = function.info;
  if (input_count < required_inputs(function) || input_count > info.input_count) {
    Text text;
    text.add("got %d inputs, but the model takes %d", input_count, info.input_count);
    for (int k = 0; k < info.input_count; ++k) {
      text.add("%s%s%s", k ? ", " : ": ", info.inputs[k].name, k < required_inputs(function) ? "" : " (optional)");
    }
    return text.raise(error, TC_ERROR_INPUT);
  }
  if (input_count > 0 && !inputs) return fail(error, TC_ERROR_USAGE, "the array of inputs is null");
  for (int k = 0; k < input_count; ++k) {
    if (is_input_given(function, inputs, input_count, k) && !check_type(function, inputs, k, error)) return false;
  }
  memset(symbols, 0, function.symbol_count * sizeof *symbols);
  return function.bind(function, inputs, input_count, symbols, error);
}

bool check_memory(const Function& function, const tc_tensor* inputs, const tc_tensor* input_layouts,
                  const tc_tensor* outputs, const tc_tensor* output_layouts, tc_error* error) {
  const tc_model_info& info = function.info;
  for (int k = 0; k < info.input_count; ++k) {
    const char* name = info.inputs[k].name;
    if (!check_address(inputs[k], input_layouts[k], "input", name, TC_ERROR_INPUT, error)) return false;
    if (!check_strides(inputs[k], input_layouts[k], name, error)) return false;
    for (int j = 0; info.inputs[k].mutated && j < info.input_count; ++j) {
      if (j != k && overlap(inputs[k], input_layouts[k].bytes, inputs[j], input_layouts[j].bytes)) {
        return fail(error, TC_ERROR_INPUT, "the model writes to input '%s', which shares memory with input '%s'", name,
                    info.inputs[j].name);
      }
    }
  }
  for (int k = 0; k < info.output_count; ++k) {
    const char* name = info.outputs[k].name;
    int64_t needed = output_layouts[k].bytes;
    if (needed < 0) return fail(error, TC_ERROR_MEMORY, "output '%s' is too large at these sizes", name);
    if (outputs[k].bytes < needed) {
      return fail(error, TC_ERROR_USAGE, "output '%s' has room for %lld bytes, but needs %lld", name,
                  (long long)outputs[k].bytes, (long long)needed);
    }
    if (!check_address(outputs[k], output_layouts[k], "output", name, TC_ERROR_USAGE, error)) return false;
    for (int j = 0; j < info.input_count; ++j) {
      if (overlap(outputs[k], needed, inputs[j], input_layouts[j].bytes)) {
        return fail(error, TC_ERROR_USAGE, "output '%s' shares memory with input '%s'", name, info.inputs[j].name);
      }
    }
    for (int j = 0; j < k; ++j) {
      if (overlap(outputs[k], needed, outputs[j], output_layouts[j].bytes)) {
        return fail(error, TC_ERROR_USAGE, "output '%s' shares memory with output '%s'", name, info.outputs[j].name);
      }
    }
  }
  return true;
}

bool bind_symbol(const Function& function, const tc_tensor* inputs, int input, int dim, const char* formula, int symbol,
                 int64_t scale, int64_t offset, int64_t* symbols, tc_error* error) {
  const Symbol& range = function.symbols[symbol];
  int64_t scaled = inputs[input].shape[dim] - offset, value = scaled / scale;
  if (scaled % scale == 0 && value >= range.lo && value <= range.hi) {
    symbols[symbol] = value;
    return true;
  }
  Text text;
  text.add_input(function, inputs, input).add(", but dimension %d must be ", dim);
  if (strcmp(formula, range.name) == 0) {
    text.add_range(range.lo, range.hi).add(" (%s)", formula);
  } else {
    text.add("%s for a whole number %s ", formula, range.name).add_range(range.lo, range.hi);
  }
  return text.raise(error, TC_ERROR_INPUT);
}

bool expect_size(const Function& function, const tc_tensor* inputs, int input, int dim, int64_t expected,
                 const char* formula, const int64_t* symbols, std::initializer_list<int> involved, tc_error* error) {
  if (inputs[input].shape[dim] == expected) return true;
  const tc_port& port = function.info.inputs[input];
  Text text;
  text.add_input(function, inputs, input).add(", but dimension %d must be %lld", dim, (long long)expected);
  if (formula) {
    text.add(": it is %s, and other dimensions give ", formula).add_values(function, symbols, involved);
  } else {
    text.add(": the model was built for shape ").add_list(port.shape, port.rank, "?");
  }
  return text.raise(error, TC_ERROR_INPUT);
}

int find_port(const tc_port* ports, int count, const char* name) {
  for (int k = 0; name && k < count; ++k) {
    if (strcmp(ports[k].name, name) == 0) return k;
  }
  return -1;
}

bool check_named_tensors(const char* role, const tc_port* ports, int port_count, const tc_named_tensor* tensors,
                         int count, tc_error* error) {
  if (count < 0 || (count > 0 && !tensors)) return fail(error, TC_ERROR_USAGE, "the array of tensors is null");
  Text text;
  int problems = 0;
  for (int k = 0; k < count; ++k) {
    const char* const name = tensors[k].name ? tensors[k].name : "";
    const tc_tensor& tensor = tensors[k].tensor;
    auto problem = [&]() -> Text& { return text.add("%s%s '%s' ", problems++ ? "; " : "", role, name); };
    const int position = find_port(ports, port_count, name);
    if (position < 0) {
      problem().add("is not one of the model's");
      continue;
    }
    const tc_port& port = ports[position];
    const tc_tensor layout = tc_contiguous(nullptr, port.dtype, port.rank, port.shape);
    const int64_t alignment = element_bytes(port.dtype) / dtype_info(port.dtype).parts;
    bool is_row_major = true;
    for (int d = 0; d < port.rank; ++d) is_row_major &= port.shape[d] == 1 || tensor.strides[d] == layout.strides[d];
    if (tensor.dtype != port.dtype) {
      problem().add("has dtype %s, not %s", dtype_info(tensor.dtype).name, dtype_info(port.dtype).name);
    } else if (tensor.rank != port.rank || memcmp(tensor.shape, port.shape, port.rank * sizeof *port.shape) != 0) {
      problem().add("does not have the shape ").add_list(port.shape, port.rank);
    } else if (span_bytes(layout) > 0 &&
               !(tensor.data && is_row_major && reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0)) {
      problem().add("needs data that is row-major, and aligned to its elements");
    }
  }
  return problems == 0 || text.raise(error, TC_ERROR_INPUT);
}

bool check_read_size(Run& run, int symbol, const char* node) {
  const Function& function = *run.function;
  const Symbol& range = function.symbols[symbol];
  int64_t value = run.symbols[symbol];
  if (value >= range.lo && value <= range.hi) return true;
  Text text;
  text.add("a size taken from the data is %lld, but must be ", (long long)value).add_range(range.lo, range.hi);
  return fail_check(function, run.error, TC_ERROR_ASSERTION, node, text.chars, run.symbols, {});
}

bool fail(tc_error* error, tc_status status, const char* format, ...) {
  error->status = status;
  error->handle = 0;
  error->key = error->node = "";
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return false;
}

bool fail_launch(tc_error* error, int handle, int site, int64_t detail) {
  if (handle < 1 || handle > program.info.launch_count || site < 0 || site >= program.sites[handle - 1].failure_count) {
    return fail(error, TC_ERROR_DEVICE, "launch %d reported the unknown failure %d", handle, site);
  }
  const Failure& failure = program.sites[handle - 1].failures[site];
  Text text;
  const char* rest = failure.message;
  for (const char* hole; (hole = strstr(rest, "{value}")); rest = hole + strlen("{value}")) {
    text.add("%.*s%lld", static_cast<int>(hole - rest), rest, (long long)detail);
  }
  text.add("%s", rest).raise(error, failure.index ? TC_ERROR_INDEX : TC_ERROR_ASSERTION);
  error->node = failure.node;
  return blame_launch(error, handle);
}

bool blame_launch(tc_error* error, int handle) {
  error->handle = handle;
  error->key = program.info.launch_keys[handle - 1];
  return false;
}

bool fail_check(const Function& function, tc_error* error, tc_status status, const char* node, const char* message,
                const int64_t* symbols, std::initializer_list<int> involved) {
  Text text;
  text.add("%s", message);
  if (involved.size() > 0) text.add(" (here ").add_values(function, symbols, involved).add(")");
  text.raise(error, status);
  error->node = node ? node : "";
  return false;
}

}  // namespace tc
