// A persistent pool of threads for many short parallel calls.
//
// Tasks are claimed by counting `unclaimed` down. A thread reads the job only after a successful claim, and the caller
// cannot move on while a claimed task is unfinished, so a worker that wakes late needs no handshake: it either finds
// nothing, or helps with whichever job is current.
#pragma once
#include <pthread.h>

#include "cpu_kernel.h"
#include "program.h"

namespace tc {

struct Pool;

struct Worker {
  Pool* pool;
  pthread_t thread;
  void* scratch;
};

// All zeros is a pool that has not started. Only the functions below touch its fields.
struct Pool {
  alignas(128) int64_t unclaimed;
  int64_t count;
  tc_task* task;
  const void* context;
  alignas(128) int64_t unfinished;
  alignas(128) int32_t wakeups;  // the futex that workers sleep on
  int32_t sleepers;
  int32_t in_run;
  int32_t stopping;
  int threads;
  int started;      // workers 1 to `started` have a thread; worker 0 is the caller
  pid_t process;    // that those threads live in
  Worker* workers;  // `threads` of them
};

// Every processor of the affinity mask, or fewer under a control group's quota.
int available_processors();

int64_t now_nanoseconds();

bool start_pool(Pool& pool, int threads, tc_error* error);
void stop_pool(Pool& pool);

// Between these two, idle workers expect more work soon, and spin for longer.
void begin_run(Pool& pool);
void end_run(Pool& pool);

void run_tasks(Pool& pool, int64_t count, tc_task* task, const void* context);

}  // namespace tc
