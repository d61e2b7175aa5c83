// How a kernel cuts its work into tasks, and the memory that each has.
#pragma once
#include "cpu/kernel.h"

#define TC_INLINE static inline __attribute__((always_inline))

namespace tc::kernels {

// What every task of a kernel receives.
struct Args {
  tc_cpu* cpu;
  void* const* buffers;
  const int64_t* sizes;
  int64_t units, tasks;
};

// The failure site that reports an allocation that the system refused.
constexpr int OUT_OF_MEMORY = -1;

// Index arithmetic. Divisors are positive.
TC_INLINE int64_t floor_div(int64_t a, int64_t d) { return a / d - (a % d < 0); }
TC_INLINE int64_t floor_mod(int64_t a, int64_t d) { return a % d + (a % d < 0 ? d : 0); }
TC_INLINE int64_t ceil_div(int64_t a, int64_t d) { return (a + d - 1) / d; }
TC_INLINE int64_t round_up(int64_t a, int64_t d) { return ceil_div(a, d) * d; }
TC_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
TC_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Into how many tasks that are worth a wake-up to cut `units` of work, `cost` each.
TC_INLINE int64_t task_count(tc_cpu* cpu, int64_t units, double cost) {
  const double worthwhile = double(units) * cost / 24000;
  if (cpu->threads == 1 || worthwhile < 2) return 1;
  return smaller(units, worthwhile < 4 * cpu->threads ? int64_t(worthwhile) : 4 * cpu->threads);
}

TC_INLINE void run_units(tc_cpu* cpu, void* const* buffers, const int64_t* sizes, int64_t units, double cost,
                         tc_task* task) {
  Args args{cpu, buffers, sizes, units, task_count(cpu, units, cost)};
  cpu->parallel(cpu, args.tasks, task, &args);
}

// Memory for one task: the thread's scratch space if that is enough, else the heap. `data` is null if neither is.
struct Scratch {
  char* data;
  void* owned = nullptr;
  int64_t& note;
  Scratch(tc_cpu* cpu, void* scratch, int64_t bytes) : data((char*)scratch + 64), note(*(int64_t*)scratch) {
    if (bytes + 64 <= TC_SCRATCH_BYTES) return;
    owned = __builtin_malloc(bytes + 64);
    data = owned ? (char*)round_up((int64_t)owned, 64) : nullptr;
    if (!owned) cpu->fail(cpu, OUT_OF_MEMORY, bytes);
  }
  // A task may leave something in the memory for the thread's next task of the launch. A negative number is nothing.
  void hold(int64_t what) { note = what + 1; }
  bool holds(int64_t what) const { return !owned && note == what + 1; }
  ~Scratch() { __builtin_free(owned); }
};

}  // namespace tc::kernels
