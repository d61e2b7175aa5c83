// Device time of single launches.
//
// A kernel runs between two marks in a graph of its own, so no delay of the host's can fall between them. From sm_90 on
// a mark is a tiny kernel that stores the GPU's clock. Older clocks tick too slowly, so there it is an event. What the
// marks themselves add is measured with empty kernels, and taken off.
#pragma once
#include "cuda/driver.h"

namespace tc {

// All zeros is a timer that has not been used yet.
class Timer {
 public:
  // Runs the kernel, waits for it, and adds its time.
  bool time(const Driver& driver, const KernelParams& kernel, Run& run, double& microseconds);
  // Around work that others queue on the run's stream. That time includes the host's delays.
  bool start(const Driver& driver, Run& run);
  bool stop(const Driver& driver, Run& run, double& microseconds);

  const char* method() const { return ready_ ? method_ : "on the GPU"; }
  void close(const Driver& driver);

 private:
  bool prepare(const Driver& driver, Run& run);
  bool measure(const Driver& driver, const KernelParams& kernel, int times, Run& run, double& microseconds);
  Result add_mark(const Driver& driver, Handle graph, Handle& last, bool stop);
  bool read_events(const Driver& driver, Run& run, double& microseconds);
  bool read_clock(const Driver& driver, Run& run, double& microseconds);

  Handle start_, stop_, module_;
  KernelParams empty_, stamp_;
  void* stamps_;                    // two int64 of device memory; null if the marks are events
  double overhead_, empty_kernel_;  // the microseconds of a pair of marks, and of an empty kernel
  bool ready_;
  char method_[120];
};

}  // namespace tc
