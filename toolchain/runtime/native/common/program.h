// What the generated wrapper gives to the common runtime, and what it gets back. Private to one library.
// Everything in the library is built without exceptions and RTTI, and uses only the C library.
#pragma once
#include <initializer_list>

#include "tc_model.h"

namespace tc {

struct Device;
struct Function;
struct Hooks;
struct Preparation;

// What a failed `Require` of a kernel means.
struct Failure {
  const char* message;  // may hold "{value}"
  const char* node;
  bool index;
};

// One launch site of the wrapper.
struct Site {
  const char* name;
  // For each buffer of a kernel: whether it is written, its dtype, its rank, its shape and its strides.
  // A size or stride c below TC_DYNAMIC stands for `function.formula(-2 - c, symbols)`.
  const int64_t* operands;
  const Failure* failures;
  int failure_count;
};

// A size that the caller's shapes or the data decide.
struct Symbol {
  const char* name;
  int64_t lo, hi;
};

// One call of the model. Pointers to tensors are device addresses.
struct Run {
  const Function* function;
  Device* device;
  const tc_create_options* options;
  tc_error* error;  // never null
  void* stream;
  void** inputs;  // the device may put others in their place before it calls `function->run`
  void** outputs;
  const int64_t* input_bytes;   // the span of each input
  const int64_t* output_bytes;  // the capacity of each output
  char* weights;
  char* state;
  char* arena;
  int64_t* symbols;  // the first `function->bound_symbols` come from the input shapes, and decide all that is static
  // Null unless the run is profiled. The device adds to entry handle - 1, by the end of `wait` at the latest.
  double* microseconds;
  int64_t* counts;
  const Hooks* hooks;           // null if there are none. Otherwise each launch is made by itself, inside a HookScope.
  tc_should_stop* should_stop;  // may be null
  void* should_stop_user;
  int64_t next_stop_check;  // on the clock of `now_nanoseconds`; 0 until the first test of a condition
};

// One function of the model.
struct Function {
  tc_model_info info;
  const Symbol* symbols;
  int symbol_count;
  int bound_symbols;
  bool replayable;  // equal bound symbols and addresses give equal launches: no control flow, read-back or callback
  // Derives the bound symbols from inputs of the right ranks, and checks every size.
  bool (*bind)(const Function& function, const tc_tensor* inputs, int input_count, int64_t* symbols, tc_error* error);
  // Write shape and strides, and bytes. Until `finished`, what depends on the data is TC_DYNAMIC.
  void (*lay_out_inputs)(const int64_t* symbols, tc_tensor* inputs);
  void (*lay_out_outputs)(const int64_t* symbols, tc_tensor* outputs, bool finished);
  int64_t (*arena_bytes)(const int64_t* symbols);
  // The launch sequence. Returns false, with `run.error` set, as soon as a step fails.
  bool (*run)(Run& run);
  int64_t (*formula)(int64_t number, const int64_t* symbols);
  const int64_t* input_defaults;  // for each optional input, the value of its elements when a call leaves it out
};

// The compiled model: constant tables. The wrapper defines the only one, `program`.
struct Program {
  const tc_model_info& info;  // the first function's, for what all have in common
  const Function* functions;
  const Site* sites;           // that of handle h is at h - 1, as in info.launch_keys
  const void* const* kernels;  // the address of each name that a KernelCode.declaration declares
  int kernel_count;
  int most_operands;               // of any kernel
  const int64_t* state_offsets;    // of each of info.states
  const Preparation* preparation;  // null unless the weights are replaceable
  int64_t blank_state_bytes;       // so many of the state's first bytes start as zeros, and are not stored
};

extern const Program program;

using Buffers = std::initializer_list<void*>;
using Integers = std::initializer_list<int64_t>;

// Errors. Each fills `error` and returns false.
bool fail(tc_error* error, tc_status status, const char* format, ...) __attribute__((format(printf, 3, 4)));
bool fail_launch(tc_error* error, int handle, int site, int64_t detail);  // failure `site` of a kernel
bool blame_launch(tc_error* error, int handle);                           // adds the launch to a filled error
bool fail_check(const Function& function, tc_error* error, tc_status status, const char* node, const char* message,
                const int64_t* symbols, std::initializer_list<int> involved);

// Steps of `Function::bind`.
// False for an optional input that the call leaves out.
bool is_input_given(const Function& function, const tc_tensor* inputs, int input_count, int input);
// Dimension `dim` of input `input` is `scale * symbol + offset`, written `formula`.
bool bind_symbol(const Function& function, const tc_tensor* inputs, int input, int dim, const char* formula, int symbol,
                 int64_t scale, int64_t offset, int64_t* symbols, tc_error* error);
// `formula` is null for a fixed size.
bool expect_size(const Function& function, const tc_tensor* inputs, int input, int dim, int64_t expected,
                 const char* formula, const int64_t* symbols, std::initializer_list<int> involved, tc_error* error);

void lay_out(tc_tensor& tensor, Integers shape, Integers strides, int64_t bytes);
tc_tensor contiguous(void* data, tc_dtype dtype, Integers shape);

// Steps of `Function::run`, besides the device's `launch`.
bool read_flag(Run& run, const void* buffer, bool& flag);
bool read_size(Run& run, const void* buffer, int symbol, const char* node);
bool call_back(Run& run, int handle, const char* name, const char* call, std::initializer_list<tc_tensor> inputs,
               std::initializer_list<tc_tensor> outputs);
// Like `call_back`, but the host does not wait for the device. The callback's JSON gains `sizes`.
bool exchange(Run& run, int handle, const char* name, const char* call, std::initializer_list<tc_tensor> inputs,
              std::initializer_list<tc_tensor> outputs, Integers sizes);

// Python's integer operators. A zero divisor is the extent of an empty tensor, and gives 0.
int64_t floor_div(int64_t a, int64_t b);
int64_t floor_mod(int64_t a, int64_t b);
int64_t maximum(int64_t a, int64_t b);

}  // namespace tc
