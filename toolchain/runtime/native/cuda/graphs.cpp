// A run is recorded with placeholders for the addresses of its inputs and outputs. That tells exactly which arguments
// follow which tensor, even if two inputs are the same memory, and a replay patches only the nodes whose tensors moved.
#include "cuda/graphs.h"

#include <stdlib.h>
#include <string.h>

#include "common/arrays.h"

namespace tc {
namespace {

// A placeholder is this flag, the tensor's number, and an offset in the low bits.
constexpr uint64_t kPlaceholder = uint64_t{1} << 63;
constexpr int kOffsetBits = 44;
constexpr int kRelaxedCapture = 2;  // other threads may go on using the driver

int tensor_count(const Run& run) { return run.function->info.input_count + run.function->info.output_count; }

uint64_t address_of(const Run& run, int tensor) {
  const int inputs = run.function->info.input_count;
  return reinterpret_cast<uint64_t>(tensor < inputs ? run.inputs[tensor] : run.outputs[tensor - inputs]);
}

int tensor_in(uint64_t placeholder) { return static_cast<int>((placeholder & ~kPlaceholder) >> kOffsetBits); }

// Host code launches its kernels itself, so they are captured as a graph, which `use` copies into a node.
template <class Use>
bool capture_host_code(const Driver& driver, const PreparedLaunch& launch, tc_error* error, Use use) {
  const char* action =
      launch.native ? "record a custom operator in a CUDA graph" : "record a call of cuBLASLt in a CUDA graph";
  Handle graph = nullptr;
  if (!driver.check(driver.begin_capture(launch.spare_stream, kRelaxedCapture), action, error)) return false;
  const bool queued = launch.queue_from_host(launch.spare_stream, error);
  const Result ended = driver.end_capture(launch.spare_stream, &graph);
  const bool ok = queued && driver.check(ended, action, error) && driver.check(use(graph), action, error);
  if (graph) driver.destroy_graph(graph);
  return ok;
}

// A node that reads or writes a tensor of the caller's.
struct PatchableNode {
  Handle node;
  PreparedLaunch launch;  // with arrays of its own
  uint64_t* recorded;     // its buffers, placeholders included

  bool copy(const PreparedLaunch& from, tc_error* error) {
    launch = from;
    launch.values = nullptr;
    launch.params.arguments = nullptr;
    if (!allocate_zeros(recorded, launch.buffer_count, error) ||
        !allocate_zeros(launch.values, launch.value_count, error) ||
        !allocate_zeros(launch.params.arguments, launch.value_count, error)) {
      return false;
    }
    memcpy(recorded, from.values, launch.buffer_count * sizeof *recorded);
    memcpy(launch.values, from.values, launch.value_count * sizeof *launch.values);
    for (int k = 0; k < launch.value_count; ++k) launch.params.arguments[k] = &launch.values[k];
    return true;
  }

  // Puts the run's addresses in place of the placeholders, and returns whether any of them changed.
  bool update_addresses(const Run& run) {
    bool moved = false;
    for (int k = 0; k < launch.buffer_count; ++k) {
      if (!(recorded[k] & kPlaceholder)) continue;
      uint64_t address = address_of(run, tensor_in(recorded[k])) + recorded[k] % (uint64_t{1} << kOffsetBits);
      moved |= address != launch.values[k];
      launch.values[k] = address;
    }
    return moved;
  }

  bool patch(const Driver& driver, Handle executable, tc_error* error) const {
    auto replace = [&](Handle child) { return driver.patch_child(executable, node, child); };
    if (launch.calls_host()) return capture_host_code(driver, launch, error, replace);
    return driver.check(driver.patch_kernel(executable, node, &launch.params), "update a CUDA graph", error);
  }
};

}  // namespace

bool PreparedLaunch::queue_from_host(Handle stream, tc_error* error) const {
  if (native) {
    tc_operator_call call = {};
    call.stream = stream;
    return call_native(*native, call, reinterpret_cast<void* const*>(values),
                       reinterpret_cast<const int64_t*>(values + buffer_count), error);
  }
  const int status = run_product(product, values, product_workspace, stream);
  return !status || fail(error, TC_ERROR_DEVICE, "cuBLASLt refused a matrix product (status %d)", status);
}

// All zeros is a graph that is yet to be recorded.
class Graph {
 public:
  bool has_shapes_of(const Run& run) const {
    return function_ == run.function &&
           memcmp(symbols_, run.symbols, run.function->bound_symbols * sizeof *symbols_) == 0;
  }

  bool record(const Driver& driver, Run& run) {
    void** placeholders;
    function_ = run.function;
    if (!allocate_zeros(symbols_, run.function->symbol_count, run.error) ||
        !driver.check(driver.create_graph(&graph_, 0), "create a CUDA graph", run.error) ||
        !allocate_zeros(placeholders, tensor_count(run), run.error)) {
      return false;
    }
    for (int k = 0; k < tensor_count(run); ++k) {
      placeholders[k] = reinterpret_cast<void*>(kPlaceholder | static_cast<uint64_t>(k) << kOffsetBits);
    }
    Run with_placeholders = run;
    with_placeholders.inputs = placeholders;
    with_placeholders.outputs = placeholders + run.function->info.input_count;
    actual_ = &run;
    bool ok = run.function->run(with_placeholders);
    free(placeholders);
    memcpy(symbols_, run.symbols, run.function->symbol_count * sizeof *symbols_);
    return ok && (!last_ || driver.check(driver.instantiate(&executable_, graph_, 0), "build a CUDA graph", run.error));
  }

  // The graph is a chain. An edge into a kernel that waits by itself is programmatic: it lets that kernel start early.
  bool add(const Driver& driver, const PreparedLaunch& launch, tc_error* error) {
    bool uses_callers_tensor = false;
    for (int k = 0; k < launch.buffer_count; ++k) uses_callers_tensor |= (launch.values[k] & kPlaceholder) != 0;
    if (uses_callers_tensor && !make_room_for_patchable(error)) return false;
    PatchableNode* patchable = uses_callers_tensor ? &patchable_[patchable_count_++] : nullptr;
    if (patchable) {
      if (!patchable->copy(launch, error)) return false;
      patchable->update_addresses(*actual_);
    }
    Handle node;
    const bool early = launch.dependent && !launch.calls_host() && !last_is_child_;
    const EdgeData edge = {early, 0, early, {}};
    const PreparedLaunch& real = patchable ? patchable->launch : launch;
    auto add_child = [&](Handle child) { return driver.add_child(&node, graph_, nullptr, 0, child); };
    if (launch.calls_host()) {
      if (!capture_host_code(driver, real, error, add_child)) return false;
    } else if (!driver.check(driver.add_kernel(&node, graph_, nullptr, 0, &real.params), "add to a CUDA graph",
                             error)) {
      return false;
    }
    if (last_ && !driver.check(driver.add_edges(graph_, &last_, &node, &edge, 1), "order a CUDA graph", error)) {
      return false;
    }
    if (patchable) patchable->node = node;
    last_ = node;
    last_is_child_ = launch.calls_host();
    return true;
  }

  bool launch(const Driver& driver, Run& run) {
    memcpy(run.symbols, symbols_, run.function->symbol_count * sizeof *symbols_);
    for (int k = 0; k < patchable_count_; ++k) {
      PatchableNode& patchable = patchable_[k];
      if (patchable.update_addresses(run) && !patchable.patch(driver, executable_, run.error)) return false;
    }
    return !executable_ || driver.check(driver.launch_graph(executable_, run.stream), "launch a CUDA graph", run.error);
  }

  // The driver lets a launch that is in flight finish.
  void destroy(const Driver& driver) {
    if (executable_) driver.destroy_executable(executable_);
    if (graph_) driver.destroy_graph(graph_);
    for (int k = 0; k < patchable_count_; ++k) {
      for (void* array :
           Buffers{patchable_[k].recorded, patchable_[k].launch.values, patchable_[k].launch.params.arguments}) {
        free(array);
      }
    }
    for (void* data : Buffers{patchable_, symbols_, this}) free(data);
  }

 private:
  // A launch in a loop makes a node on every trip, so their number is not known beforehand.
  bool make_room_for_patchable(tc_error* error) {
    if (patchable_count_ < patchable_capacity_) return true;
    const int capacity = 2 * patchable_capacity_ + 8;
    PatchableNode* larger;
    if (!allocate_zeros(larger, capacity, error)) return false;
    for (int k = 0; k < patchable_count_; ++k) larger[k] = patchable_[k];
    free(patchable_);
    patchable_ = larger;
    patchable_capacity_ = capacity;
    return true;
  }

  const Function* function_;
  int64_t* symbols_;  // as the recorded run left them
  Handle graph_, executable_, last_;
  bool last_is_child_;  // only kernel nodes can have programmatic edges
  PatchableNode* patchable_;
  int patchable_count_, patchable_capacity_;
  const Run* actual_;  // while recording: the run with the real addresses
};

bool GraphCache::replay(const Driver& driver, Run& run) {
  if (run.arena != arena_) clear(driver);
  arena_ = run.arena;
  int found = 0;
  while (found < count_ && !graphs_[found]->has_shapes_of(run)) ++found;
  Graph* graph = found < count_ ? graphs_[found] : nullptr;
  if (!graph) {
    if (!allocate_zeros(graph, 1, run.error)) return false;
    recording_ = graph;
    bool ok = graph->record(driver, run);
    recording_ = nullptr;
    if (!ok) {
      graph->destroy(driver);
      return false;
    }
    if (count_ == kCapacity) graphs_[--count_]->destroy(driver);
    found = count_++;
  }
  memmove(graphs_ + 1, graphs_, found * sizeof *graphs_);
  graphs_[0] = graph;
  if (graph->launch(driver, run)) return true;
  clear(driver);  // a failed patch leaves the graph's addresses unknown
  return false;
}

bool GraphCache::record(const Driver& driver, const PreparedLaunch& launch, tc_error* error) {
  return recording_->add(driver, launch, error);
}

void GraphCache::clear(const Driver& driver) {
  while (count_ > 0) graphs_[--count_]->destroy(driver);
}

}  // namespace tc
