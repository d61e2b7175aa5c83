// What the wrapper calls, besides its device's `launch` and the checks.
#include <alloca.h>
#include <stdio.h>
#include <string.h>

#include "common/checks.h"
#include "common/clock.h"
#include "common/device.h"
#include "common/hooks.h"

namespace tc {
namespace {

constexpr int64_t kNanosecondsBetweenStopChecks = 50'000'000;

// Asks the caller whether to go on, but seldom, since Python has to take its interpreter lock to answer.
bool may_continue(Run& run) {
  if (!run.should_stop) return true;
  const int64_t now = now_nanoseconds();
  if (now < run.next_stop_check) return true;
  const bool first = run.next_stop_check == 0;
  run.next_stop_check = now + kNanosecondsBetweenStopChecks;
  if (first || run.should_stop(run.should_stop_user) == 0) return true;
  return fail(run.error, TC_ERROR_STOPPED, "the run was stopped");
}

// A value is trusted only once the kernels before it are known not to have failed.
bool read_back(Run& run, void* to, const void* from, size_t bytes) {
  return wait(run.device, run.error) && download(run.device, to, from, bytes, run.error);
}

bool run_callback(Run& run, int handle, const char* name, const char* call, std::initializer_list<tc_tensor> inputs,
                  std::initializer_list<tc_tensor> outputs) {
  const tc_fallback_call request = {sizeof request,
                                    program.info.launch_keys[handle - 1],
                                    call,
                                    inputs.begin(),
                                    outputs.begin(),
                                    static_cast<int32_t>(inputs.size()),
                                    static_cast<int32_t>(outputs.size()),
                                    run.stream};
  const HookScope hooks(run, handle, request);
  if (!begin_callback(run, handle)) return false;
  char message[sizeof run.error->message] = "";
  int32_t status = run.options->fallback(run.options->fallback_user, &request, message, sizeof message);
  if (!end_callback(run, handle)) return false;
  if (status == 0) return true;
  message[sizeof message - 1] = 0;
  if (message[0]) {
    fail(run.error, TC_ERROR_CALLBACK, "%s", message);
  } else {
    fail(run.error, TC_ERROR_CALLBACK, "%s failed", name);
  }
  return blame_launch(run.error, handle);
}

}  // namespace

void lay_out(tc_tensor& tensor, Integers shape, Integers strides, int64_t bytes) {
  tensor.rank = static_cast<int32_t>(shape.size());
  tensor.bytes = bytes;
  for (int d = 0; d < tensor.rank; ++d) {
    tensor.shape[d] = shape.begin()[d];
    tensor.strides[d] = strides.begin()[d];
  }
}

tc_tensor contiguous(void* data, tc_dtype dtype, Integers shape) {
  tc_tensor tensor = tc_contiguous(data, dtype, static_cast<int32_t>(shape.size()), shape.begin());
  tensor.bytes = span_bytes(tensor);
  return tensor;
}

bool read_flag(Run& run, const void* buffer, bool& flag) {
  unsigned char byte = 0;
  if (!may_continue(run) || !read_back(run, &byte, buffer, 1)) return false;
  flag = byte != 0;
  return true;
}

bool read_size(Run& run, const void* buffer, int symbol, const char* node) {
  return read_back(run, &run.symbols[symbol], buffer, sizeof(int64_t)) && check_read_size(run, symbol, node);
}

bool call_back(Run& run, int handle, const char* name, const char* call, std::initializer_list<tc_tensor> inputs,
               std::initializer_list<tc_tensor> outputs) {
  return wait(run.device, run.error) && run_callback(run, handle, name, call, inputs, outputs);
}

bool exchange(Run& run, int handle, const char* name, const char* call, std::initializer_list<tc_tensor> inputs,
              std::initializer_list<tc_tensor> outputs, Integers sizes) {
  constexpr size_t kMostDigits = 24;  // of a size, with its sign and a comma
  const size_t room = strlen(call) + kMostDigits * (sizes.size() + 1);
  char* const text = static_cast<char*>(alloca(room));
  size_t end = snprintf(text, room, "{\"sizes\":[");
  for (const int64_t& size : sizes) {
    end += snprintf(text + end, room - end, "%s%lld", &size == sizes.begin() ? "" : ",", static_cast<long long>(size));
  }
  snprintf(text + end, room - end, "],%s", call + 1);
  return run_callback(run, handle, name, text, inputs, outputs);
}

int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return static_cast<int64_t>(-static_cast<uint64_t>(a));  // INT64_MIN / -1 would trap
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

int64_t floor_mod(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

}  // namespace tc
