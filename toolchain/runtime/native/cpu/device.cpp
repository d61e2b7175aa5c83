// The CPU as a device.
#include "cpu/device.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/device.h"
#include "common/hooks.h"
#include "common/host_memory.h"
#include "cpu/pool.h"

namespace tc {

struct Device {
  tc_cpu cpu;  // first, so that a kernel's `tc_cpu*` is also the device
  int32_t failed;
  int failed_site;
  int64_t failed_detail;
  int64_t callback_start;
  Pool pool;
  void* reservations[kReservations];
};

namespace {

constexpr int kMostThreads = 4096;
constexpr int kAllocationSite = -1;  // what a kernel reports when the heap refuses it; the detail is the size

void parallel_on(tc_cpu* cpu, int64_t threads, int64_t count, tc_task* task, const void* context) {
  run_tasks(reinterpret_cast<Device*>(cpu)->pool, threads, count, task, context);
}

void parallel(tc_cpu* cpu, int64_t count, tc_task* task, const void* context) {
  parallel_on(cpu, cpu->threads, count, task, context);
}

// Keeps the first failure that any thread reports.
void record_failure(tc_cpu* cpu, int site, int64_t detail) {
  Device& device = *reinterpret_cast<Device*>(cpu);
  if (__atomic_load_n(&device.failed, __ATOMIC_RELAXED) || __atomic_exchange_n(&device.failed, 1, __ATOMIC_RELAXED)) {
    return;
  }
  device.failed_site = site;
  device.failed_detail = detail;
}

struct OperatorTasks {
  tc_operator_task* task;
  void* context;
};

void parallel_for_operator(const tc_operator_call* call, int64_t count, tc_operator_task* task, void* context) {
  const OperatorTasks tasks = {task, context};
  auto run_one = [](const void* given, int64_t number, void*) {
    const OperatorTasks& own = *static_cast<const OperatorTasks*>(given);
    own.task(own.context, number);
  };
  if (count > 0) parallel(static_cast<tc_cpu*>(call->runtime), count, run_one, &tasks);
}

void record_time(Run& run, int handle, int64_t start) {
  run.microseconds[handle - 1] += (now_nanoseconds() - start) * 1e-3;
  run.counts[handle - 1] += 1;
}

}  // namespace

Device* open_device(const tc_create_options& options, const Reservation (&reservations)[kReservations],
                    tc_error* error) {
  if (options.threads > kMostThreads) {
    fail(error, TC_ERROR_USAGE, "%d threads are too many: the limit is %d", options.threads, kMostThreads);
    return nullptr;
  }
  Device* device = static_cast<Device*>(allocate_host(sizeof(Device), error));
  if (!device) return nullptr;
  *device = {};
  const int threads = options.threads > 0 ? options.threads : available_processors();
  device->cpu = {threads, parallel, record_failure, parallel_on};
  bool ok = start_pool(device->pool, device->cpu.threads, error);
  for (int k = 0; ok && k < kReservations; ++k) {
    if (reservations[k].bytes == 0) continue;
    device->reservations[k] = allocate_host(reservations[k].bytes, error);
    *reservations[k].data = static_cast<char*>(device->reservations[k]);
    ok = device->reservations[k] != nullptr;
  }
  if (ok) return device;
  close_device(device);
  return nullptr;
}

void close_device(Device* device) {
  stop_pool(device->pool);
  for (void* memory : device->reservations) free(memory);
  free(device);
}

void reset_after_fork(Device* device) {
  device->failed = 0;
  reset_pool_after_fork(device->pool);
}

bool enter(Device*, tc_error*) { return true; }

void leave(Device*) {}

void* allocate(Device*, size_t bytes, tc_error* error) { return allocate_host(bytes, error); }

void release(Device*, void* data) { free(data); }

bool upload(Device*, void* to, const void* from, size_t bytes, tc_error*) {
  memcpy(to, from, bytes);
  return true;
}

bool download(Device* device, void* to, const void* from, size_t bytes, tc_error* error) {
  return upload(device, to, from, bytes, error);
}

bool clear(Device*, void* data, size_t bytes, tc_error*) {
  memset(data, 0, bytes);
  return true;
}

bool execute(Device* device, Run& run) {
  begin_run(device->pool);
  bool ok = run.function->run(run);
  end_run(device->pool);
  return ok;
}

bool upload_in_pieces(Device*, void* to, int64_t bytes, PieceReader* read, void* user, tc_error* error) {
  return read(user, static_cast<char*>(to), 0, bytes, error);
}

bool finish_work(Device*, tc_error*) { return true; }

bool wait(Device*, tc_error*) { return true; }

bool launch(Run& run, int handle, tc_cpu_kernel& kernel, Buffers buffers, Integers integers) {
  Device& device = *run.device;
  const HookScope hooks(run, handle, buffers, integers, 0);
  int64_t start = run.microseconds ? now_nanoseconds() : 0;
  kernel(&device.cpu, buffers.begin(), integers.begin());
  if (run.microseconds) record_time(run, handle, start);
  return check_launch(run, handle);
}

bool launch(Run& run, int handle, const NativeKernel& kernel, Buffers buffers, Integers integers) {
  tc_operator_call call = {};
  call.parallel = parallel_for_operator;
  call.threads = run.device->cpu.threads;
  call.runtime = &run.device->cpu;
  const HookScope hooks(run, handle, buffers, integers, 0);
  const int64_t start = run.microseconds ? now_nanoseconds() : 0;
  const bool ok = call_native(kernel, call, buffers.begin(), integers.begin(), run.error);
  if (run.microseconds) record_time(run, handle, start);
  return ok || blame_launch(run.error, handle);
}

bool check_launch(Run& run, int handle) {
  Device& device = *run.device;
  if (!device.failed) return true;
  device.failed = 0;
  if (device.failed_site != kAllocationSite) {
    return fail_launch(run.error, handle, device.failed_site, device.failed_detail);
  }
  fail(run.error, TC_ERROR_MEMORY, "out of memory: cannot allocate %lld bytes", (long long)device.failed_detail);
  return blame_launch(run.error, handle);
}

bool begin_callback(Run& run, int) {
  end_run(run.device->pool);  // lets the workers sleep, since PyTorch has threads of its own
  run.device->callback_start = now_nanoseconds();
  return true;
}

bool end_callback(Run& run, int handle) {
  if (run.microseconds) record_time(run, handle, run.device->callback_start);
  begin_run(run.device->pool);
  return true;
}

int thread_count(Device* device) { return device->cpu.threads; }

const char* timing_method(Device*) { return "wall clock"; }

}  // namespace tc
