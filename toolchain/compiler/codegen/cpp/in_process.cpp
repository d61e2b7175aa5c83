// For in_process.py: runs and times a list of launches. Each user links a library of its own.
#include "common/checksum.cpp"
#include "common/host_memory.cpp"
#include "cpu/pool.cpp"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace tc {

extern tc_cpu_kernel* const listed_kernels[];  // defined by in_process.py

// The files above call these, whose usual definitions need a whole model.
bool fail(tc_error*, tc_status, const char*, ...) { return false; }
int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

static Pool pool;

// A row of `LaunchTable.rows`.
struct TimedLaunch {
  int64_t kernel;
  void* const* buffers;
  const int64_t* sizes;
  int64_t nanoseconds;
};

EXPORTED int tc_model_start_threads() { return start_pool(pool, available_processors(), nullptr); }

EXPORTED void tc_model_stop_threads() { stop_pool(pool); }

EXPORTED void tc_model_time_launches(TimedLaunch* launches, int count) {
  auto parallel = [](tc_cpu*, int64_t tasks, tc_task* task, const void* context) {
    run_tasks(pool, pool.threads, tasks, task, context);
  };
  auto ignore_failure = [](tc_cpu*, int, int64_t) {};  // a tuner's inputs are made up, and a recipe has no checks
  auto parallel_on = [](tc_cpu*, int64_t threads, int64_t tasks, tc_task* task, const void* context) {
    run_tasks(pool, threads, tasks, task, context);
  };
  tc_cpu cpu{pool.threads, parallel, ignore_failure, parallel_on};
  begin_run(pool);
  for (TimedLaunch* launch = launches; launch < launches + count; ++launch) {
    const int64_t start = now_nanoseconds();
    listed_kernels[launch->kernel](&cpu, launch->buffers, launch->sizes);
    launch->nanoseconds = now_nanoseconds() - start;
  }
  end_run(pool);
}

}  // namespace tc
