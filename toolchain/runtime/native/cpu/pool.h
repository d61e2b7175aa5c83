// A persistent pool of threads for many short parallel calls.
//
// Each worker has a range of the tasks, the same one whenever the count is the same, so that it meets data that its own
// cache still holds, and no counter is contended. It claims them from the front, and then the others' from the back.
// A thread reads the job only after a successful claim, and the caller cannot move on while a claimed task is
// unfinished, so a worker that wakes late needs no handshake: it either finds nothing, or helps with the current job.
#pragma once
#include <pthread.h>

#include "common/program.h"
#include "cpu/kernel.h"

namespace tc {

struct Pool;

struct Worker {
  alignas(128) uint64_t range;  // its unclaimed tasks: the first in the low half, and the end in the high half
  alignas(128) Pool* pool;
  pthread_t thread;
  void* scratch;
  uint64_t last_job;  // the last job of which it ran a task
};

// All zeros is a pool that has not started. Only the functions below touch its fields.
struct Pool {
  // The latest job's number in the high bits, and how many workers it wants in the low 16.
  alignas(128) uint64_t posted;
  uint64_t job;
  int64_t first_task;
  tc_task* task;
  const void* context;
  uint64_t float_mode;  // the caller's
  alignas(128) int64_t unfinished;
  alignas(128) int32_t wakeups;  // the futex that workers sleep on
  int32_t sleepers;
  int32_t in_run;
  int32_t stopping;
  int threads;
  int started;      // workers 1 to `started` have a thread; worker 0 is the caller
  bool forked;      // the threads stayed in the parent process, and the next run starts new ones
  Worker* workers;  // `threads` of them
};

// Every processor of the affinity mask, or fewer under a control group's quota.
int available_processors();

bool start_pool(Pool& pool, int threads, tc_error* error);
void stop_pool(Pool& pool);

// In a forked child, which has none of the threads: forgets them, and any job that they were in the middle of.
void reset_pool_after_fork(Pool& pool);

// Between these two, idle workers expect more work soon, and spin for longer.
void begin_run(Pool& pool);
void end_run(Pool& pool);

// Runs tasks 0 to count - 1 on at most `threads` threads, the caller included, and returns when all have finished.
void run_tasks(Pool& pool, int64_t threads, int64_t count, tc_task* task, const void* context);

}  // namespace tc
