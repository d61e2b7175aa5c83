// Tells the caller's hooks about each launch. With no hooks set, this costs a launch two null checks.
#pragma once
#include "common/program.h"

namespace tc {

struct Hooks {
  tc_launch_begin* begin;  // either may be null
  tc_launch_end* end;
  void* user;
  tc_tensor* operands;  // room for `program.most_operands`
};

// Calls `begin` in its constructor and `end` in its destructor, so the two pair up even if the launch fails.
class HookScope {
 public:
  // Around a kernel. The last `grid_rank` of the integers are its numbers of blocks.
  HookScope(const Run& run, int handle, Buffers buffers, Integers integers, int grid_rank) : hooks_(run.hooks) {
    if (hooks_) begin_kernel(run, handle, buffers, integers, grid_rank);
  }

  // Around a fallback or a collective.
  HookScope(const Run& run, int handle, const tc_fallback_call& call);

  ~HookScope() {
    if (hooks_ && hooks_->end) hooks_->end(hooks_->user, &launch_, context_);
  }

  HookScope(const HookScope&) = delete;

 private:
  void begin_kernel(const Run& run, int handle, Buffers buffers, Integers integers, int grid_rank);
  void begin(const Run& run, int handle);

  const Hooks* hooks_;
  tc_launch launch_;
  void* context_;
};

}  // namespace tc
