// For --tune: runs and times a list of launches. Each rehearsal links a library of its own.
#include "common/checksum.cpp"
#include "common/host_memory.cpp"
#include "cpu/pool.cpp"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace tc {

extern tc_cpu_kernel* const rehearsed[];

bool fail(tc_error*, tc_status, const char*, ...) { return false; }
int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

static Pool stage;

struct Step {
  int64_t kernel;
  void* const* buffers;
  const int64_t* sizes;
  int64_t nanoseconds;
};

EXPORTED int tc_model_start_rehearsal() { return start_pool(stage, available_processors(), nullptr); }

EXPORTED void tc_model_stop_rehearsal() { stop_pool(stage); }

// The inputs are made up, so a failed check means nothing.
EXPORTED void tc_model_rehearse(Step* steps, int count) {
  tc_cpu cpu{stage.threads,
             [](tc_cpu*, int64_t tasks, tc_task* task, const void* context) {
               run_tasks(stage, stage.threads, tasks, task, context);
             },
             [](tc_cpu*, int, int64_t) {},
             [](tc_cpu*, int64_t threads, int64_t tasks, tc_task* task, const void* context) {
               run_tasks(stage, threads, tasks, task, context);
             }};
  begin_run(stage);
  for (Step* step = steps; step < steps + count; ++step) {
    const int64_t start = now_nanoseconds();
    rehearsed[step->kernel](&cpu, step->buffers, step->sizes);
    step->nanoseconds = now_nanoseconds() - start;
  }
  end_run(stage);
}

}  // namespace tc
