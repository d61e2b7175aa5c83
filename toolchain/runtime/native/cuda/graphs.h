// A run recorded as a CUDA graph, and a bounded cache of those, one for each function and set of input shapes.
#pragma once
#include "common/native_kernel.h"
#include "cuda/blas.h"
#include "cuda/driver.h"

namespace tc {

// One launch, ready for the driver. `values` holds the arguments, and starts with `buffer_count` addresses.
struct PreparedLaunch {
  KernelParams params;
  uint64_t* values;
  int value_count;
  int buffer_count;
  bool dependent;            // a programmatic dependent launch, which may start before the previous one ends
  PreparedProduct* product;  // if not null, this runs in the kernel's place
  void* product_workspace;
  Handle spare_stream;  // an idle one, on which the product can be captured

  const NativeKernel* native;  // if not null, this host code runs in the kernel's place

  bool calls_host() const { return product || native; }
  bool queue_from_host(Handle stream, tc_error* error) const;
};

class Graph;

// All zeros is an empty cache.
class GraphCache {
 public:
  // Launches the graph for the run's shapes. If there is none yet, calls the function to record it.
  bool replay(const Driver& driver, Run& run);
  // While that happens, launches must go to `record`.
  bool recording() const { return recording_; }
  bool record(const Driver& driver, const PreparedLaunch& launch, tc_error* error);
  void clear(const Driver& driver);

 private:
  static constexpr int kCapacity = 32;
  Graph* graphs_[kCapacity];  // the most recently used first
  int count_;
  Graph* recording_;
  const char* arena_;  // the one that they were recorded with
};

}  // namespace tc
