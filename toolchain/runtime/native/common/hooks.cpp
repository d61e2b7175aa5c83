#include "common/hooks.h"

#include "common/checks.h"

namespace tc {
namespace {

// Describes the operands that a kernel writes, or those that it only reads, and returns their count.
int describe_operands(const Run& run, const Site& site, Buffers buffers, bool written, tc_tensor* tensors) {
  auto extent = [&](int64_t code) { return code >= TC_DYNAMIC ? code : run.function->formula(-2 - code, run.symbols); };
  const int64_t* row = site.operands;
  int count = 0;
  for (void* buffer : buffers) {
    const int rank = static_cast<int>(row[2]);
    if ((row[0] != 0) == written) {
      tc_tensor& tensor = tensors[count++] = {buffer, 0, static_cast<tc_dtype>(row[1]), rank, {}, {}};
      bool known = true;
      for (int d = 0; d < rank; ++d) {
        tensor.shape[d] = extent(row[3 + d]);
        tensor.strides[d] = extent(row[3 + rank + d]);
        known &= tensor.shape[d] != TC_DYNAMIC && tensor.strides[d] != TC_DYNAMIC;
      }
      tensor.bytes = known ? span_bytes(tensor) : TC_DYNAMIC;
    }
    row += 3 + 2 * rank;
  }
  return count;
}

}  // namespace

HookScope::HookScope(const Run& run, int handle, const tc_fallback_call& call) : hooks_(run.hooks) {
  if (!hooks_) return;
  launch_ = {};
  launch_.inputs = call.inputs;
  launch_.outputs = call.outputs;
  launch_.input_count = call.input_count;
  launch_.output_count = call.output_count;
  begin(run, handle);
}

void HookScope::begin_kernel(const Run& run, int handle, Buffers buffers, Integers integers, int grid_rank) {
  const Site& site = program.sites[handle - 1];
  launch_ = {};
  launch_.inputs = hooks_->operands;
  launch_.input_count = describe_operands(run, site, buffers, false, hooks_->operands);
  tc_tensor* outputs = hooks_->operands + launch_.input_count;
  launch_.outputs = outputs;
  launch_.output_count = describe_operands(run, site, buffers, true, outputs);
  launch_.integers = integers.begin();
  launch_.integer_count = static_cast<int64_t>(integers.size()) - grid_rank;
  for (int d = 0; d < 3; ++d) launch_.grid[d] = d < grid_rank ? integers.end()[d - grid_rank] : launch_.grid[0] > 0;
  begin(run, handle);
}

void HookScope::begin(const Run& run, int handle) {
  launch_.size = sizeof launch_;
  launch_.name = program.sites[handle - 1].name;
  launch_.key = program.info.launch_keys[handle - 1];
  launch_.handle = handle;
  launch_.stream = run.stream;
  context_ = hooks_->begin ? hooks_->begin(hooks_->user, &launch_) : nullptr;
}

}  // namespace tc
