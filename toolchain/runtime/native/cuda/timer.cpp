#include "cuda/timer.h"

#include <stdio.h>
#include <stdlib.h>

namespace tc {
namespace {

constexpr char kHelpers[] = R"(.version 7.0
.target sm_80
.address_size 64
.visible .entry tc_empty() { ret; }
.visible .entry tc_stamp(.param .u64 to) {
  .reg .u64 address, now;
  mov.u64 now, %globaltimer;
  ld.param.u64 address, [to];
  st.global.u64 [address], now;
  ret;
}
)";
constexpr int kFineClockArch = 90;
constexpr int kSamples = 15;
constexpr int kChain = 9;  // empty kernels in a row, to tell their cost from the marks'

double median(double (&samples)[kSamples]) {
  qsort(samples, kSamples, sizeof *samples, [](const void* a, const void* b) {
    double difference = *static_cast<const double*>(a) - *static_cast<const double*>(b);
    return (difference > 0) - (difference < 0);
  });
  return samples[kSamples / 2];
}

}  // namespace

bool Timer::prepare(const Driver& driver, Run& run) {
  if (ready_) return true;
  auto made = [&](Result result) { return driver.check(result, "set up the profiler", run.error); };
  const bool fine_clock = built_capability() >= kFineClockArch;
  empty_ = stamp_ = {nullptr, {1, 1, 1}, {1, 1, 1}, 0, nullptr, {}};
  if (!(start_ || made(driver.create_event(&start_, 0))) || !(stop_ || made(driver.create_event(&stop_, 0))) ||
      !(module_ || made(driver.load_module(&module_, kHelpers))) ||
      !made(driver.get_function(&empty_.function, module_, "tc_empty")) ||
      !made(driver.get_function(&stamp_.function, module_, "tc_stamp")) ||
      !(stamps_ || !fine_clock || made(driver.allocate(&stamps_, 2 * sizeof(int64_t))))) {
    return false;
  }
  double one[kSamples], chain[kSamples];
  for (int k = 0; k < kSamples; ++k) {
    if (!measure(driver, empty_, 1, run, one[k]) || !measure(driver, empty_, kChain, run, chain[k])) return false;
  }
  empty_kernel_ = (median(chain) - median(one)) / (kChain - 1);
  overhead_ = median(one) - empty_kernel_;
  snprintf(method_, sizeof method_, "%s, less %.1f us of overhead each; an empty kernel takes %.1f us",
           stamps_ ? "the GPU's clock" : "CUDA events", overhead_, empty_kernel_);
  ready_ = true;
  return true;
}

Result Timer::add_mark(const Driver& driver, Handle graph, Handle& last, bool stop) {
  const Handle before = last;
  if (!stamps_) return driver.add_event(&last, graph, &before, 1, stop ? stop_ : start_);
  int64_t* to = static_cast<int64_t*>(stamps_) + (stop ? 1 : 0);
  void* arguments[] = {&to};
  KernelParams stamp = stamp_;
  stamp.arguments = arguments;
  return driver.add_kernel(&last, graph, &before, 1, &stamp);
}

bool Timer::measure(const Driver& driver, const KernelParams& kernel, int times, Run& run, double& microseconds) {
  auto done = [&](Result result) { return driver.check(result, "time a launch", run.error); };
  Handle graph, last, executable = nullptr;
  if (!done(driver.create_graph(&graph, 0))) return false;
  // The first nodes take the cost of starting a graph, and of running the mark for the first time.
  bool ok = done(driver.add_kernel(&last, graph, nullptr, 0, &empty_));
  for (int k = 0; ok && k < (stamps_ ? 3 : 1); ++k) ok = done(add_mark(driver, graph, last, false));
  for (int k = 0; ok && k < times; ++k) {
    const Handle before = last;
    ok = done(driver.add_kernel(&last, graph, &before, 1, &kernel));
  }
  ok = ok && done(add_mark(driver, graph, last, true)) && done(driver.instantiate(&executable, graph, 0)) &&
       done(driver.upload_graph(executable, run.stream)) && done(driver.launch_graph(executable, run.stream)) &&
       (stamps_ ? read_clock(driver, run, microseconds) : read_events(driver, run, microseconds));
  if (executable) driver.destroy_executable(executable);
  driver.destroy_graph(graph);
  return ok;
}

bool Timer::read_events(const Driver& driver, Run& run, double& microseconds) {
  float milliseconds = 0;
  bool ok = driver.check(driver.synchronize(run.stream), "wait for the GPU", run.error) &&
            driver.check(driver.elapsed_milliseconds(&milliseconds, start_, stop_), "read an event", run.error);
  microseconds = 1e3 * milliseconds;
  return ok;
}

bool Timer::read_clock(const Driver& driver, Run& run, double& microseconds) {
  int64_t nanoseconds[2] = {};
  auto read = [&](Result result) { return driver.check(result, "read the GPU's clock", run.error); };
  bool ok = read(driver.download(nanoseconds, stamps_, sizeof nanoseconds, run.stream)) &&
            read(driver.synchronize(run.stream));
  microseconds = (nanoseconds[1] - nanoseconds[0]) / 1e3;
  return ok;
}

bool Timer::time(const Driver& driver, const KernelParams& kernel, Run& run, double& microseconds) {
  double elapsed;
  if (!prepare(driver, run) || !measure(driver, kernel, 1, run, elapsed)) return false;
  microseconds += elapsed - overhead_ > empty_kernel_ ? elapsed - overhead_ : empty_kernel_;
  return true;
}

bool Timer::start(const Driver& driver, Run& run) {
  return prepare(driver, run) && driver.check(driver.record_event(start_, run.stream), "record an event", run.error);
}

bool Timer::stop(const Driver& driver, Run& run, double& microseconds) {
  double elapsed;
  if (!driver.check(driver.record_event(stop_, run.stream), "record an event", run.error)) return false;
  if (!read_events(driver, run, elapsed)) return false;
  microseconds += elapsed;
  return true;
}

void Timer::close(const Driver& driver) {
  if (module_) driver.unload_module(module_);
  if (stamps_) driver.free(stamps_);
  if (start_) driver.destroy_event(start_);
  if (stop_) driver.destroy_event(stop_);
}

}  // namespace tc
