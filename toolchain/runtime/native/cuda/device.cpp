// A GPU as a device: the primary context, the model's kernels, and the order of its work across streams.
#include "cuda/device.h"

#include <alloca.h>
#include <stdlib.h>

#include "common/device.h"
#include "common/hooks.h"
#include "cuda/graphs.h"
#include "cuda/nvtx.h"
#include "cuda/timer.h"

namespace tc {

// In mapped host memory, so that looking for a failure costs one read. The first thread
// to fail sets the latch, a word of device memory, and then writes this.
struct ErrorRecord {
  int64_t handle, site, detail;
};

struct LoadedCubin {
  Handle module, function;
  PreparedProduct* product;
};

struct Device {
  Driver driver;
  int gpu, capability;
  Multiprocessors multiprocessors;
  Handle context;
  bool pushed;  // `enter` made the context current
  bool use_graphs;
  LoadedCubin* cubins;  // by slot
  int cubin_count;
  char* block;  // holds the model's reservations, both workspaces, the scratch memory and the latch
  char* workspace;
  char* product_workspace;
  int64_t workspace_bytes, product_workspace_bytes;
  char* scratch;  // two halves, since a launch may fill its own while the one ahead still runs
  int64_t scratch_half_bytes;
  bool second_scratch_half;
  char* latch;
  volatile ErrorRecord* record;
  void* mapped_record;
  Handle copy_stream, stream_change;
  Handle stream;   // of the last run
  bool pending;    // work that nobody has waited for may be queued there
  bool capturing;  // the current run is being captured by the caller, and so queues nothing
  GraphCache graphs;
  Timer timer;
};

namespace {

constexpr int kProcessorsAttribute = 16, kProcessorSharedAttribute = 81, kSharedLimitAttribute = 97;
constexpr int kDependentLaunchAttribute = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
constexpr unsigned kMapped = 2, kNonBlocking = 1, kDisableTiming = 2;
constexpr uint64_t kAlignment = 512;      // as the driver aligns its own small allocations
constexpr int64_t kPieceBytes = 4 << 20;  // long enough for the link's full speed, and short enough for the cache
constexpr int kOptionalArguments = 4;     // the workspace, the latch, the error record and the handle
constexpr int kHiddenArguments = 2;       // Triton's: the scratch memory, and that of its profiler, which is never used

const CudaKernel& kernel_at(int k) { return *static_cast<const CudaKernel*>(program.kernels[k]); }

int oldest_driver() {
  int oldest = 0;
  for (int k = 0; k < program.kernel_count; ++k) {
    for (int c = 0; c < kernel_at(k).cubin_count; ++c) {
      oldest = static_cast<int>(maximum(oldest, kernel_at(k).cubins[c].oldest_driver));
    }
  }
  return oldest;
}

// Waits for the last run's stream, if anything may still be queued there.
bool drain(Device& device, tc_error* error) {
  if (!device.pending) return true;
  device.pending = false;
  return device.driver.check(device.driver.synchronize(device.stream), "finish the work on the GPU", error);
}

bool finish_copy(Device& device, Result queued, tc_error* error) {
  const char* action = "copy to or from the GPU";
  return device.driver.check(queued, action, error) &&
         device.driver.check(device.driver.synchronize(device.copy_stream), action, error);
}

bool zero(Device& device, void* data, size_t bytes, tc_error* error) {
  return finish_copy(device, device.driver.fill(data, 0, bytes, device.copy_stream), error);
}

bool load_cubin(Device& device, const CudaKernel& kernel, const Cubin& cubin, tc_error* error) {
  const Driver& driver = device.driver;
  auto loaded = [&](Result result) { return driver.check(result, "load the model's kernels", error); };
  int limit = 0;
  if (!loaded(driver.device_attribute(&limit, kSharedLimitAttribute, device.gpu))) return false;
  if (cubin.shared_bytes > limit) {
    return fail(error, TC_ERROR_DEVICE,
                "this model was built for %s and needs %d bytes of shared memory in a block, but this GPU has %d: "
                "build it with --arch sm_%d",
                program.info.arch, cubin.shared_bytes, limit, best_architecture(device.capability));
  }
  LoadedCubin& slot = device.cubins[cubin.slot];
  if (cubin.product && (slot.product = prepare_product(*cubin.product))) {
    device.product_workspace_bytes = kLibraryWorkspaceBytes;
    return true;
  }
  return loaded(driver.load_module(&slot.module, cubin.image)) &&
         loaded(driver.get_function(&slot.function, slot.module, kernel.entry)) &&
         loaded(configure_function(driver.set_function_attribute, slot.function, device.multiprocessors, cubin.start,
                                   cubin.shared_bytes));
}

bool load_kernels(Device& device, tc_error* error) {
  int count = 0;
  for (int k = 0; k < program.kernel_count; ++k) count += kernel_at(k).cubin_count;
  device.cubins = static_cast<LoadedCubin*>(calloc(count + 1, sizeof(LoadedCubin)));
  if (!device.cubins) return fail(error, TC_ERROR_MEMORY, "out of memory");
  device.cubin_count = count;
  for (int k = 0; k < program.kernel_count; ++k) {
    const CudaKernel& kernel = kernel_at(k);
    for (int c = 0; c < kernel.cubin_count; ++c) {
      if (!load_cubin(device, kernel, kernel.cubins[c], error)) return false;
      device.workspace_bytes = maximum(device.workspace_bytes, kernel.cubins[c].workspace_bytes);
      device.scratch_half_bytes = maximum(device.scratch_half_bytes, kernel.cubins[c].scratch_bytes);
    }
  }
  return true;
}

// The driver rounds each allocation up to 2 MiB, so all memory that lasts as long as the device shares one.
bool allocate_block(Device& device, const Reservation (&given)[kReservations], tc_error* error) {
  static_assert(kReservations == 3);
  const Reservation reservations[] = {{&device.latch, sizeof(int32_t)},
                                      {&device.workspace, device.workspace_bytes},
                                      {&device.product_workspace, device.product_workspace_bytes},
                                      {&device.scratch, 2 * device.scratch_half_bytes},
                                      given[0],
                                      given[1],
                                      given[2]};
  auto aligned = [](uint64_t offset) { return (offset + kAlignment - 1) / kAlignment * kAlignment; };
  uint64_t end = 0;
  for (const Reservation& reservation : reservations) end = aligned(end) + reservation.bytes;
  if (!(device.block = static_cast<char*>(allocate(&device, end, error)))) return false;
  end = 0;
  for (const Reservation& reservation : reservations) {
    if (reservation.bytes) *reservation.data = device.block + aligned(end);
    end = aligned(end) + reservation.bytes;
  }
  return zero(device, device.latch, aligned(sizeof(int32_t)) + device.workspace_bytes, error);
}

bool set_up(Device& device, const Reservation (&reservations)[kReservations], tc_error* error) {
  const Driver& driver = device.driver;
  auto made = [&](Result result) { return driver.check(result, "set up the GPU", error); };
  void* record;
  if (!made(driver.allocate_host(&record, sizeof(ErrorRecord), kMapped))) return false;
  device.record = static_cast<ErrorRecord*>(record);
  device.record->handle = 0;
  return made(driver.device_attribute(&device.multiprocessors.count, kProcessorsAttribute, device.gpu)) &&
         made(driver.device_attribute(&device.multiprocessors.shared_bytes, kProcessorSharedAttribute, device.gpu)) &&
         made(driver.map_host(&device.mapped_record, record, 0)) &&
         made(driver.create_stream(&device.copy_stream, kNonBlocking)) &&
         made(driver.create_event(&device.stream_change, kDisableTiming)) && load_kernels(device, error) &&
         allocate_block(device, reservations, error);
}

void tear_down(Device& device) {
  const Driver& driver = device.driver;
  device.graphs.clear(driver);
  device.timer.close(driver);
  for (int k = 0; k < device.cubin_count; ++k) {
    if (device.cubins[k].module) driver.unload_module(device.cubins[k].module);
    release_product(device.cubins[k].product);
  }
  if (device.block) driver.free(device.block);
  if (device.record) driver.free_host(const_cast<ErrorRecord*>(device.record));
  if (device.stream_change) driver.destroy_event(device.stream_change);
  if (device.copy_stream) driver.destroy_stream(device.copy_stream);
}

// Runs share the arena, so one that changes stream must still come after the last.
bool move_to_stream(Device& device, Run& run) {
  const Driver& driver = device.driver;
  auto ordered = [&](Result result) { return driver.check(result, "order a run after the last one", run.error); };
  if (device.pending && device.stream != run.stream &&
      !(ordered(driver.record_event(device.stream_change, device.stream)) &&
        ordered(driver.wait_for_event(run.stream, device.stream_change, 0)))) {
    return false;
  }
  device.stream = run.stream;
  device.pending = true;
  return true;
}

// Adds the launch to the graph that is being recorded, or times it, or queues it.
bool submit(Device& device, Run& run, int handle, const PreparedLaunch& launch) {
  const Driver& driver = device.driver;
  const KernelParams& params = launch.params;
  if (device.graphs.recording()) return device.graphs.record(driver, launch, run.error);
  if (launch.calls_host()) {
    device.pending |= !device.capturing;
    if (!run.microseconds) return launch.queue_from_host(run.stream, run.error);
    ++run.counts[handle - 1];
    return device.timer.start(driver, run) && launch.queue_from_host(run.stream, run.error) &&
           device.timer.stop(driver, run, run.microseconds[handle - 1]);
  }
  if (run.microseconds) {
    ++run.counts[handle - 1];
    return device.timer.time(driver, params, run, run.microseconds[handle - 1]);
  }
  LaunchAttribute dependent = {kDependentLaunchAttribute, {1}};
  const LaunchConfig config = {{params.grid[0], params.grid[1], params.grid[2]},
                               {params.block[0], 1, 1},
                               params.shared_bytes,
                               run.stream,
                               &dependent,
                               launch.dependent};
  device.pending |= !device.capturing;
  return driver.check(driver.launch(&config, params.function, params.arguments, nullptr), "launch a kernel", run.error);
}

}  // namespace

Device* open_device(const tc_create_options& options, const Reservation (&reservations)[kReservations],
                    tc_error* error) {
  Device* device = static_cast<Device*>(calloc(1, sizeof(Device)));
  if (!device) {
    fail(error, TC_ERROR_MEMORY, "out of memory");
    return nullptr;
  }
  Driver& driver = device->driver;
  device->use_graphs = !(options.flags & TC_CREATE_NO_CUDA_GRAPHS);
  bool ok = driver.open(oldest_driver(), error) &&
            driver.find_device(options.device_index, device->gpu, device->capability, error) &&
            driver.check(driver.retain_context(&device->context, device->gpu), "open the GPU", error) &&
            enter(device, error);
  if (ok) {
    ok = set_up(*device, reservations, error);
    leave(device);
  }
  if (ok) return device;
  close_device(device);
  return nullptr;
}

void close_device(Device* device) {
  tc_error ignored;
  if (device->context && enter(device, &ignored)) {
    tear_down(*device);
    leave(device);
  }
  if (device->context) device->driver.release_context(device->gpu);
  free(device->cubins);
  free(device);
}

// CUDA cannot be used in a forked child, and the driver says so itself.
void reset_after_fork(Device*) {}

bool enter(Device* device, tc_error* error) {
  const Driver& driver = device->driver;
  Handle current;
  if (!driver.check(driver.current_context(&current), "use the GPU", error)) return false;
  device->pushed = current != device->context;
  return !device->pushed || driver.check(driver.push_context(device->context), "use the GPU", error);
}

void leave(Device* device) {
  Handle context;
  if (device->pushed) device->driver.pop_context(&context);
}

void* allocate(Device* device, size_t bytes, tc_error* error) {
  void* data;
  return device->driver.check(device->driver.allocate(&data, bytes), "allocate GPU memory", error) ? data : nullptr;
}

void release(Device* device, void* data) {
  tc_error ignored;  // a fault of the context stays, and the next call reports it
  drain(*device, &ignored);
  device->driver.free(data);
}

bool upload(Device* device, void* to, const void* from, size_t bytes, tc_error* error) {
  return drain(*device, error) &&
         finish_copy(*device, device->driver.upload(to, from, bytes, device->copy_stream), error);
}

bool download(Device* device, void* to, const void* from, size_t bytes, tc_error* error) {
  return drain(*device, error) &&
         finish_copy(*device, device->driver.download(to, from, bytes, device->copy_stream), error);
}

bool clear(Device* device, void* data, size_t bytes, tc_error* error) {
  return drain(*device, error) && zero(*device, data, bytes, error);
}

bool upload_in_pieces(Device* device, void* to, int64_t bytes, PieceReader* read, void* user, tc_error* error) {
  const Driver& driver = device->driver;
  auto done = [&](Result result) { return driver.check(result, "copy to the GPU", error); };
  const int64_t piece = bytes < kPieceBytes ? bytes : kPieceBytes;
  void* pinned;
  if (!drain(*device, error) || !done(driver.allocate_host(&pinned, bytes > piece ? 2 * piece : piece, 0)))
    return false;
  bool ok = true;
  for (int64_t start = 0; ok && start < bytes; start += piece) {
    char* const half = static_cast<char*>(pinned) + start / piece % 2 * piece;
    const int64_t count = bytes - start < piece ? bytes - start : piece;
    ok = read(user, half, start, count, error) && done(driver.synchronize(device->copy_stream)) &&
         done(driver.upload(static_cast<char*>(to) + start, half, count, device->copy_stream));
  }
  const Result last = driver.synchronize(device->copy_stream);
  driver.free_host(pinned);
  return ok && done(last);
}

bool finish_work(Device* device, tc_error* error) { return drain(*device, error); }

bool execute(Device* device, Run& run) {
  const Driver& driver = device->driver;
  int capture = 0;
  if (!driver.check(driver.is_capturing(run.stream, &capture), "use the stream", run.error)) return false;
  device->capturing = capture != 0;
  const Function& function = *run.function;
  if (device->capturing) {
    if (function.replayable && !run.microseconds) return function.run(run);
    return fail(
        run.error, TC_ERROR_USAGE, "the stream is being captured, but %s waits for the GPU between launches",
        function.replayable ? "a profiled run" : "a model with control flow, sizes from data or calls on the host");
  }
  if (!move_to_stream(*device, run)) return false;
  const bool replays = device->use_graphs && function.replayable && !run.microseconds && !run.hooks;
  return replays ? device->graphs.replay(driver, run) : function.run(run);
}

bool wait(Device* device, tc_error* error) {
  if (!drain(*device, error)) return false;
  volatile ErrorRecord& record = *device->record;
  const int handle = static_cast<int>(record.handle);
  if (handle == 0) return true;
  fail_launch(error, handle, static_cast<int>(record.site), record.detail);
  record.handle = 0;
  zero(*device, device->latch, sizeof(int32_t), error);
  return false;
}

bool launch(Run& run, int handle, const CudaKernel& kernel, Buffers buffers, Integers integers) {
  Device& device = *run.device;
  const char* key = program.info.launch_keys[handle - 1];
  const NvtxRange range(key);
  const Cubin* cubin = kernel.cubins;
  const int64_t rows = kernel.rows ? kernel.rows(integers.begin()) : 0;
  int64_t grid[3] = {1, 1, 1};
  for (int d = 0; d < kernel.grid_rank; ++d) grid[d] = integers.end()[d - kernel.grid_rank];
  const int64_t blocks = grid[1] > 0 && grid[2] > 0 ? grid[0] : 0;
  while (rows > cubin->most_rows) ++cubin;
  const HookScope hooks(run, handle, buffers, integers, kernel.grid_rank);

  const size_t room = buffers.size() + integers.size() + kOptionalArguments + kHiddenArguments;
  PreparedLaunch launch = {
      {device.cubins[cubin->slot].function,
       {static_cast<unsigned>(blocks), static_cast<unsigned>(grid[1]), static_cast<unsigned>(grid[2])},
       {static_cast<unsigned>(cubin->threads), 1, 1},
       static_cast<unsigned>(launch_shared_bytes(device.multiprocessors, cubin->start, cubin->shared_bytes, blocks)),
       nullptr,
       {}},
      nullptr,
      0,
      static_cast<int>(buffers.size()),
      cubin->start != Start::kAfter,
      device.cubins[cubin->slot].product,
      device.product_workspace,
      device.copy_stream,
      nullptr};
  launch.values = static_cast<uint64_t*>(alloca(room * sizeof(uint64_t)));
  launch.params.arguments = static_cast<void**>(alloca(room * sizeof(void*)));
  // Every argument gets 64 bits. A kernel that takes 32 reads the low half, which comes first.
  auto pass = [&](uint64_t value) {
    launch.params.arguments[launch.value_count] = &launch.values[launch.value_count];
    launch.values[launch.value_count++] = value;
  };
  for (void* buffer : buffers) pass(reinterpret_cast<uint64_t>(buffer));
  for (size_t k = 0; k + kernel.grid_rank < integers.size(); ++k) pass(integers.begin()[k]);
  if (cubin->workspace_bytes) pass(reinterpret_cast<uint64_t>(device.workspace));
  if (kernel.reports) {
    pass(reinterpret_cast<uint64_t>(device.latch));
    pass(reinterpret_cast<uint64_t>(device.mapped_record));
    pass(handle);
  }
  if (cubin->scratch_bytes) device.second_scratch_half = !device.second_scratch_half;
  pass(reinterpret_cast<uint64_t>(device.scratch) + (device.second_scratch_half ? device.scratch_half_bytes : 0));
  pass(0);

  if (blocks > INT32_MAX) {
    fail(run.error, TC_ERROR_DEVICE, "%lld blocks are more than one launch may have", static_cast<long long>(blocks));
  } else if (blocks <= 0 || submit(device, run, handle, launch)) {
    return true;
  }
  return blame_launch(run.error, handle);
}

bool launch(Run& run, int handle, const NativeKernel& kernel, Buffers buffers, Integers integers) {
  const NvtxRange range(program.info.launch_keys[handle - 1]);
  const HookScope hooks(run, handle, buffers, integers, 0);
  PreparedLaunch launch = {};
  launch.native = &kernel;
  launch.spare_stream = run.device->copy_stream;
  launch.values = static_cast<uint64_t*>(alloca((buffers.size() + integers.size()) * sizeof(uint64_t)));
  for (void* buffer : buffers) launch.values[launch.value_count++] = reinterpret_cast<uint64_t>(buffer);
  launch.buffer_count = launch.value_count;
  for (int64_t integer : integers) launch.values[launch.value_count++] = integer;
  return submit(*run.device, run, handle, launch) || blame_launch(run.error, handle);
}

bool begin_callback(Run& run, int) { return !run.microseconds || run.device->timer.start(run.device->driver, run); }

bool end_callback(Run& run, int handle) {
  run.device->pending = true;
  if (!run.microseconds) return true;
  ++run.counts[handle - 1];
  return run.device->timer.stop(run.device->driver, run, run.microseconds[handle - 1]);
}

int thread_count(Device*) { return 1; }

const char* timing_method(Device* device) { return device->timer.method(); }

}  // namespace tc
