// Samples where the threads of a running CPU model are. It is a part of probe.so.
//
// Each thread has a timer that signals it, which needs no privilege, unlike the kernel's performance events. The signal
// is SIGURG: it is ignored by default, so one that arrives after the handler is gone does no harm. The launch hooks of
// the C interface say which launch is running.
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#include "tc_model.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr int kFrames = 3;
constexpr int kMostThreads = 8;

struct Sample {
  int64_t handle;
  uint64_t addresses[kFrames];  // in the model's library, innermost first, and then zeros
};

// The caller sets the fields down to `address_of`, and gives the rest zeroed room.
struct Sampler {
  Sample* samples;
  int64_t capacity;
  int64_t count;
  uint64_t code_start, code_end;  // of the model's library
  const uint8_t* is_kernel;       // by handle; a fallback is not sampled
  decltype(&_Unwind_Backtrace) backtrace;
  decltype(&_Unwind_GetIP) address_of;
  int64_t handle;  // of the running launch, or 0
  int timer_count;
  int timers[kMostThreads];
  struct sigaction former;
};
static_assert(sizeof(Sampler) <= 1024);

struct Walk {
  const Sampler& sampler;
  Sample& sample;
  int depth;
};

bool is_in_library(const Sampler& sampler, uint64_t address) {
  return sampler.code_start <= address && address < sampler.code_end;
}

_Unwind_Reason_Code keep_frame(_Unwind_Context* frame, void* argument) {
  Walk& walk = *static_cast<Walk*>(argument);
  const uint64_t address = walk.sampler.address_of(frame);
  if (is_in_library(walk.sampler, address)) walk.sample.addresses[walk.depth++] = address;
  return walk.depth < kFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
}

uint64_t interrupted_at(const void* context) {
  const mcontext_t& machine = static_cast<const ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  return machine.gregs[REG_RIP];
#elif defined(__aarch64__)
  return machine.pc;
#else
  return 0;
#endif
}

void take_sample(int, siginfo_t* info, void* context) {
  if (info->si_code != SI_TIMER) return;
  Sampler& sampler = *static_cast<Sampler*>(info->si_value.sival_ptr);
  const int64_t handle = __atomic_load_n(&sampler.handle, __ATOMIC_RELAXED);
  if (handle == 0) return;
  const int64_t number = __atomic_fetch_add(&sampler.count, 1, __ATOMIC_RELAXED);
  if (number >= sampler.capacity) return;
  Sample& sample = sampler.samples[number];
  sample.handle = handle;
  if (const uint64_t address = interrupted_at(context); is_in_library(sampler, address)) {
    sample.addresses[0] = address;
    return;
  }
  const int error = errno;
  Walk walk{sampler, sample, 0};  // the thread is in the C library: find out who called it
  sampler.backtrace(keep_frame, &walk);
  errno = error;
}

// The kernel's `sigevent`, which the C libraries declare in different ways.
struct ThreadEvent {
  void* value;
  int signal, method, thread;
  int padding[11];
};

}  // namespace

EXPORT void* tc_model_sampler_launch_begin(void* user, const tc_launch* launch) {
  Sampler& sampler = *static_cast<Sampler*>(user);
  __atomic_store_n(&sampler.handle, sampler.is_kernel[launch->handle] ? launch->handle : 0, __ATOMIC_RELAXED);
  return nullptr;
}

EXPORT void tc_model_sampler_launch_end(void* user, const tc_launch*, void*) {
  __atomic_store_n(&static_cast<Sampler*>(user)->handle, 0, __ATOMIC_RELAXED);
}

// Samples the first few of the threads, each every `nanoseconds`, which is under a second. Returns how many it samples.
EXPORT int tc_model_sampler_start(Sampler* sampler, const int* threads, int count, int nanoseconds) {
  struct sigaction action = {};
  action.sa_sigaction = take_sample;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGURG, &action, &sampler->former);
  const itimerspec period = {{0, nanoseconds}, {0, nanoseconds}};
  for (int k = 0; k < count && sampler->timer_count < kMostThreads; ++k) {
    ThreadEvent event = {sampler, SIGURG, SIGEV_THREAD_ID, threads[k], {}};
    int& timer = sampler->timers[sampler->timer_count];
    if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) != 0) continue;
    syscall(SYS_timer_settime, timer, 0, &period, nullptr);
    ++sampler->timer_count;
  }
  return sampler->timer_count;
}

// A thread may still be inside the handler on return, so the sampler and this library must outlive the model's threads.
EXPORT void tc_model_sampler_stop(Sampler* sampler) {
  for (int k = 0; k < sampler->timer_count; ++k) syscall(SYS_timer_delete, sampler->timers[k]);
  sigaction(SIGURG, &sampler->former, nullptr);
}
