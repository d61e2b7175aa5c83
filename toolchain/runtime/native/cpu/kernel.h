// What a generated CPU kernel and the CPU runtime see of each other.
#pragma once
#include <stdint.h>

// Each thread has this much scratch memory, aligned to a page. It keeps its contents from one of the thread's tasks to
// the next within a parallel call. For the thread's first task, the first eight bytes are zero.
#define TC_SCRATCH_BYTES (4 << 20)

struct tc_cpu;

// One piece of a kernel's work. `context` is what the kernel gave to `parallel`.
typedef void tc_task(const void* context, int64_t task, void* scratch);

// Add fields only at the end: `tc repro` compiles the kernels of older artifacts with this header.
struct tc_cpu {
  int threads;
  // Runs tasks 0 to count - 1, each once, on the caller and the pool, and returns when all have finished.
  // Each thread starts on its own run of consecutive tasks, and then helps the others from the ends of theirs.
  // A single task runs on the caller, and wakes nobody.
  void (*parallel)(tc_cpu* cpu, int64_t count, tc_task* task, const void* context);
  // Reports failure `site` of the current launch. Any thread may call it; the first report is kept.
  void (*fail)(tc_cpu* cpu, int site, int64_t detail);
  // `parallel` on no more than `threads` threads.
  void (*parallel_on)(tc_cpu* cpu, int64_t threads, int64_t count, tc_task* task, const void* context);
};

typedef void tc_cpu_kernel(tc_cpu* cpu, void* const* buffers, const int64_t* sizes);
