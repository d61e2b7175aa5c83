#include "cpu/pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/host_memory.h"
#include "cpu/float_mode.h"

namespace tc {
namespace {

// Waking a sleeper costs tens of microseconds, so a worker spins through the gaps between launches, and through the
// gap between back-to-back runs. After kYieldAfter it also yields, in case another thread needs its processor.
// These times are in nanoseconds.
constexpr int64_t kSpinInRun = 3'000'000;
constexpr int64_t kSpinAfterRun = 200'000;
constexpr int64_t kYieldAfter = 30'000;
constexpr int kPausesPerClockRead = 32;
constexpr int64_t kMostTasks = INT_MAX;  // in one job
constexpr uint64_t kOneInHighHalf = uint64_t{1} << 32;
constexpr int kWorkerCountBits = 16;  // of `Pool::posted`
constexpr size_t kStackBytes = 8 << 20;

template <class T>
T load(const T& word) {
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
}

template <class T>
void store(T& word, T value) {
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
}

// Returns the value that the word had before.
template <class T>
T fetch_add(T& word, T amount) {
  return __atomic_fetch_add(&word, amount, __ATOMIC_SEQ_CST);
}

void pause_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

// Spins until `ready()`, and returns true, or until `give_up(nanoseconds waited)`.
template <class Ready, class GiveUp>
bool spin(Ready ready, GiveUp give_up) {
  for (int64_t start = 0;;) {
    for (int k = 0; k < kPausesPerClockRead; ++k) {
      if (ready()) return true;
      pause_processor();
    }
    int64_t now = now_nanoseconds();
    if (start == 0) start = now;
    if (give_up(now - start)) return false;
    if (now - start > kYieldAfter) sched_yield();
  }
}

void wake_all(Pool& pool) {
  fetch_add(pool.wakeups, 1);
  syscall(SYS_futex, &pool.wakeups, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// Takes one task off the front or the back of the owner's range. Returns -1 if none is left.
int64_t claim(Worker& owner, bool from_front) {
  for (uint64_t range = load(owner.range);;) {
    const int64_t first = range % kOneInHighHalf, end = range / kOneInHighHalf;
    if (first >= end) return -1;
    const uint64_t rest = from_front ? range + 1 : range - kOneInHighHalf;
    if (__atomic_compare_exchange_n(&owner.range, &range, rest, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
      return from_front ? first : end - 1;
    }
  }
}

// Before a worker's first task of a job. A result must not depend on which thread computes it.
void join_job(const Pool& pool, Worker& worker) {
  worker.last_job = pool.job;
  *static_cast<int64_t*>(worker.scratch) = 0;
  if (float_mode() != pool.float_mode) set_float_mode(pool.float_mode);
}

// Runs the worker's own tasks from the front, and then steals the other workers' from the back.
void work_on_job(Pool& pool, int self, int workers) {
  Worker& worker = pool.workers[self];
  for (int k = 0; k < workers; ++k) {
    int64_t finished = 0;
    for (int64_t task; (task = claim(pool.workers[(self + k) % workers], k == 0)) >= 0; ++finished) {
      if (worker.last_job != pool.job) join_job(pool, worker);
      pool.task(pool.context, pool.first_task + task, worker.scratch);
    }
    const bool job_is_done = finished > 0 && fetch_add(pool.unfinished, -finished) == finished;
    if (job_is_done) return;
  }
}

void* worker_main(void* argument) {
  Worker& worker = *static_cast<Worker*>(argument);
  Pool& pool = *worker.pool;
  const int self = static_cast<int>(&worker - pool.workers);
  uint64_t last_posted = 0;
  auto has_news = [&] { return load(pool.posted) != last_posted || load(pool.stopping); };
  auto should_sleep = [&](int64_t waited) { return waited > (load(pool.in_run) ? kSpinInRun : kSpinAfterRun); };
  while (!load(pool.stopping)) {
    if (spin(has_news, should_sleep)) {
      last_posted = load(pool.posted);
      const int workers = last_posted & ((1 << kWorkerCountBits) - 1);
      if (self < workers) work_on_job(pool, self, workers);
      continue;
    }
    // Work that is posted after this look at `has_news` finds `sleepers` raised, and changes `wakeups`.
    int32_t seen = load(pool.wakeups);
    fetch_add(pool.sleepers, 1);
    if (!has_news()) syscall(SYS_futex, &pool.wakeups, FUTEX_WAIT_PRIVATE, seen, nullptr);
    fetch_add(pool.sleepers, -1);
  }
  return nullptr;
}

// Returns 0 or the error of the first thread that could not start. The pool works with however many did.
int start_threads(Pool& pool) {
  pool.forked = false;
  sigset_t all, before;  // signals are for the application's own threads
  sigfillset(&all);
  sigdelset(&all, SIGURG);  // but a profile samples with this one
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  int status = 0;
  while (pool.started + 1 < pool.threads) {
    Worker& worker = pool.workers[pool.started + 1];
    if ((status = pthread_create(&worker.thread, &attributes, worker_main, &worker)) != 0) break;
    pthread_setname_np(worker.thread, "tc-worker");
    ++pool.started;
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return status;
}

// Reads up to two integers, and returns how many there were.
int read_integers(const char* folder, const char* name, long long* first, long long* second) {
  char path[PATH_MAX + 64];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%lld %lld", first, second);
  fclose(file);
  return count;
}

// The quota of one control group of version 2 or 1, in whole processors.
int quota_of(const char* folder) {
  long long quota = 0, period = 0, unused = 0;
  bool found = read_integers(folder, "cpu.max", &quota, &period) == 2 ||
               (read_integers(folder, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                read_integers(folder, "cpu.cfs_period_us", &period, &unused) == 1);
  return found && quota > 0 && period > 0 ? static_cast<int>((quota + period - 1) / period) : INT_MAX;
}

// The tightest quota of this process's control group and its ancestors.
int quota() {
  FILE* groups = fopen("/proc/self/cgroup", "re");
  if (!groups) return INT_MAX;
  int least = INT_MAX;
  char line[PATH_MAX / 2], folder[PATH_MAX];
  while (fgets(line, sizeof line, groups)) {
    line[strcspn(line, "\n")] = 0;
    const char* group = strchr(line, '/');
    bool unified = strncmp(line, "0::", 3) == 0;
    if (!group || !(unified || strstr(line, ":cpu,") || strstr(line, ":cpu:") || strstr(line, ",cpu:"))) continue;
    const char* root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    snprintf(folder, sizeof folder, "%s%s", root, group);
    for (; strlen(folder) >= strlen(root); *strrchr(folder, '/') = 0) {
      int processors = quota_of(folder);
      if (processors < least) least = processors;
    }
  }
  fclose(groups);
  return least;
}

}  // namespace

int available_processors() {
  cpu_set_t mask;
  long allowed = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
  int limit = quota();
  return static_cast<int>(maximum(1, allowed < limit ? allowed : limit));
}

bool start_pool(Pool& pool, int threads, tc_error* error) {
  pool.workers = static_cast<Worker*>(allocate_host(threads * sizeof(Worker), error));
  if (!pool.workers) return false;
  memset(pool.workers, 0, threads * sizeof(Worker));
  pool.threads = threads;
  for (int k = 0; k < threads; ++k) {
    pool.workers[k].pool = &pool;
    if (!(pool.workers[k].scratch = allocate_host(TC_SCRATCH_BYTES, error))) return false;
  }
  int status = start_threads(pool);
  return status == 0 || fail(error, TC_ERROR_DEVICE, "cannot start %d threads: %s", threads, strerror(status));
}

void stop_pool(Pool& pool) {
  store(pool.stopping, 1);
  wake_all(pool);
  for (int k = 1; k <= pool.started; ++k) pthread_join(pool.workers[k].thread, nullptr);
  for (int k = 0; k < pool.threads; ++k) free(pool.workers[k].scratch);
  free(pool.workers);
}

void reset_pool_after_fork(Pool& pool) {
  pool.forked = true;
  pool.started = pool.sleepers = pool.in_run = 0;
  for (int k = 0; k < pool.threads; ++k) pool.workers[k].range = 0;
}

void begin_run(Pool& pool) {
  if (pool.forked) start_threads(pool);
  store(pool.in_run, 1);
}

void end_run(Pool& pool) { store(pool.in_run, 0); }

void run_tasks(Pool& pool, int64_t threads, int64_t count, tc_task* task, const void* context) {
  int64_t workers = threads < pool.started + 1 ? threads : pool.started + 1;
  if (count < workers) workers = count;
  if (workers <= 1) {
    void* scratch = pool.workers[0].scratch;
    *static_cast<int64_t*>(scratch) = 0;
    for (int64_t k = 0; k < count; ++k) task(context, k, scratch);
    return;
  }
  for (int64_t first = 0; first < count; first += kMostTasks) {
    const int64_t tasks = count - first < kMostTasks ? count - first : kMostTasks;
    ++pool.job;
    pool.first_task = first;
    pool.task = task;
    pool.context = context;
    pool.float_mode = float_mode();
    __atomic_store_n(&pool.unfinished, tasks, __ATOMIC_RELAXED);
    for (int64_t k = 0; k < workers; ++k) {
      const uint64_t begin = tasks * k / workers, end = tasks * (k + 1) / workers;
      const uint64_t range = begin + end * kOneInHighHalf;
      __atomic_store_n(&pool.workers[k].range, range, __ATOMIC_RELEASE);
    }
    store(pool.posted, pool.job << kWorkerCountBits | static_cast<uint64_t>(workers));
    if (load(pool.sleepers) > 0) wake_all(pool);
    work_on_job(pool, 0, static_cast<int>(workers));
    spin([&] { return load(pool.unfinished) == 0; }, [](int64_t) { return false; });
  }
}

}  // namespace tc
