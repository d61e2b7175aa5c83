// What run.py calls: the kernel, on the thread pool that the model runs on. TC_KERNEL is the kernel's name.
#include <sys/mman.h>

#include "cpu/pool.cpp"

#define EXPORTED extern "C" __attribute__((visibility("default")))

extern "C" tc_cpu_kernel TC_KERNEL;

namespace tc {

// The pool calls these three, whose usual definitions need a whole model.
bool fail(tc_error*, tc_status, const char*, ...) { return false; }
int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

void* allocate_host(size_t bytes, tc_error*) {
  constexpr size_t kPage = 4096, kHugePage = 2 << 20;
  const size_t alignment = bytes >= kHugePage / 2 ? kHugePage : kPage;
  const size_t rounded = (bytes + alignment - 1) / alignment * alignment;
  void* data = aligned_alloc(alignment, rounded);
  if (data && alignment == kHugePage) madvise(data, rounded, MADV_HUGEPAGE);
  return data;
}

static Pool pool;

struct Harness {
  tc_cpu cpu;        // first, so that a kernel's `tc_cpu*` is also the harness
  int64_t* failure;  // whether a check failed, which one, and on what value
};

static void parallel_on(tc_cpu*, int64_t threads, int64_t count, tc_task* task, const void* context) {
  run_tasks(pool, threads, count, task, context);
}

static void parallel(tc_cpu* cpu, int64_t count, tc_task* task, const void* context) {
  parallel_on(cpu, cpu->threads, count, task, context);
}

static void keep_first_failure(tc_cpu* cpu, int site, int64_t value) {
  int64_t* failure = reinterpret_cast<Harness*>(cpu)->failure;
  if (__atomic_exchange_n(&failure[0], 1, __ATOMIC_RELAXED)) return;
  failure[1] = site;
  failure[2] = value;
}

EXPORTED void* allocate(int64_t bytes) { return allocate_host(bytes, nullptr); }

// Returns how many there are, or 0. They wait for work as they do between the launches of a model.
EXPORTED int start_threads(int threads) {
  if (!start_pool(pool, threads > 0 ? threads : available_processors(), nullptr)) return 0;
  begin_run(pool);
  return pool.threads;
}

// Returns the microseconds that the kernel took.
EXPORTED double launch(void* const* buffers, const int64_t* sizes, int64_t* failure) {
  Harness harness{{pool.threads, parallel, keep_first_failure, parallel_on}, failure};
  const int64_t start = now_nanoseconds();
  TC_KERNEL(&harness.cpu, buffers, sizes);
  return (now_nanoseconds() - start) * 1e-3;
}

}  // namespace tc
