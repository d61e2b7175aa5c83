// The C interface's calls that read and write an instance's state.
#include "common/checks.h"
#include "common/instance.h"

namespace tc {
namespace {

// Checks all the tensors, and then calls `copy(in_state, on_host, bytes)` for each.
template <class Copy>
bool for_each_state(tc_model& model, const tc_named_tensor* tensors, int count, tc_error* error, Copy copy) {
  const tc_model_info& info = program.info;
  if (!check_named_tensors("the state", info.states, info.state_count, tensors, count, error)) return false;
  for (int k = 0; k < count; ++k) {
    const int position = find_port(info.states, info.state_count, tensors[k].name);
    const int64_t bytes = span_bytes(tensors[k].tensor);
    if (bytes > 0 && !copy(model.state + program.state_offsets[position], tensors[k].tensor.data, bytes)) return false;
  }
  return true;
}

}  // namespace

bool reset_state(tc_model& model, tc_error* error) {
  const int64_t blank = program.blank_state_bytes, stored = stored_state_bytes();
  model.changing_state = true;
  const bool ok =
      (blank == 0 || clear(model.device, model.state, blank, error)) &&
      (stored == 0 || upload(model.device, model.state + blank, model.weights->initial_state.data, stored, error));
  model.changing_state = false;
  if (ok) model.state_is_partly_updated = false;
  return ok;
}

}  // namespace tc

using namespace tc;

tc_status tc_model_reset(tc_model* model, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) { return reset_state(*model, error); });
}

tc_status tc_model_read_state(tc_model* model, const tc_named_tensor* tensors, int32_t count, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) {
    return for_each_state(*model, tensors, count, error, [&](const char* state, void* host, int64_t bytes) {
      return download(model->device, host, state, bytes, error);
    });
  });
}

tc_status tc_model_write_state(tc_model* model, const tc_named_tensor* tensors, int32_t count, tc_error* error) {
  return on_instance(model, error, [&](tc_error* error) {
    model->changing_state = true;
    const bool ok = for_each_state(*model, tensors, count, error, [&](char* state, const void* host, int64_t bytes) {
      return upload(model->device, state, host, bytes, error);
    });
    model->changing_state = false;
    return ok;
  });
}

tc_status tc_model_seed(tc_model* model, uint64_t seed, tc_error* error) {
  uint64_t seed_and_streams[] = {seed, 0};
  const int64_t shape[] = {2};
  const tc_named_tensor state = {"_random", tc_contiguous(seed_and_streams, TC_INT64, 1, shape)};
  const bool draws = find_port(program.info.states, program.info.state_count, state.name) >= 0;
  return tc_model_write_state(model, &state, draws ? 1 : 0, error);
}
