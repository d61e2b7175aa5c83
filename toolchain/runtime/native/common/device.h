// What a device implements. A library links exactly one: the folder cpu/ or the folder cuda/.
//
// The wrapper includes "<device>/device.h", which must be quick to compile, and must declare
//     bool tc::launch(Run& run, int handle, KERNEL& kernel, Buffers buffers, Integers integers);
// where KERNEL is the type that KernelCode.declaration gives to a kernel's name, and `integers` are those of
// Backend.integers. `launch` holds a HookScope around the kernel, and times it when `run.microseconds` is set.
//
// A function that returns false has filled the error, through `fail` or `fail_launch`. Calls on one device never
// overlap, may come from any thread, and all but `open_device` and `close_device` lie between `enter` and `leave`.
#pragma once
#include "common/program.h"

namespace tc {

// Memory that lasts as long as the device. It is aligned as `allocate`'s is, and `*data` stays null if `bytes` is 0.
struct Reservation {
  char** data;
  int64_t bytes;
};
constexpr int kReservations = 3;

// Checks that a GPU can run `program.info.arch`, loads `program.kernels` and allocates `reservations`. Returns null on
// failure.
Device* open_device(const tc_create_options& options, const Reservation (&reservations)[kReservations],
                    tc_error* error);
void close_device(Device* device);

// In a forked child, before anything else. The parent may have been in the middle of a run.
void reset_after_fork(Device* device);

// Around each call of the C interface: the place to make a context current. `leave` follows only a successful `enter`.
bool enter(Device* device, tc_error* error);
void leave(Device* device);

// `bytes` is positive and the memory is aligned to 256. Returns null on failure.
void* allocate(Device* device, size_t bytes, tc_error* error);
// Queued work may still use the memory. When the arena grows, the old one is released and `Run::arena` changes.
void release(Device* device, void* data);

// Copies come after all work of earlier runs and of the current one, and are complete on return.
bool upload(Device* device, void* to, const void* from, size_t bytes, tc_error* error);
bool download(Device* device, void* to, const void* from, size_t bytes, tc_error* error);
// Writes zeros, at the time at which a copy would be made.
bool clear(Device* device, void* data, size_t bytes, tc_error* error);

// Puts bytes `start` to `start + bytes` of some source at `to`, which is memory of the host.
typedef bool PieceReader(void* user, char* to, int64_t start, int64_t bytes, tc_error* error);
// Uploads what `read` gives, in order. One piece is read while the one before is copied.
bool upload_in_pieces(Device* device, void* to, int64_t bytes, PieceReader* read, void* user, tc_error* error);

// Waits for all queued work. A failure that a kernel has recorded stays for `wait` to report.
bool finish_work(Device* device, tc_error* error);

// Calls the run's function, or replays a recording of it if that is `replayable`, after earlier runs' work even if
// that is on another stream. `run` and what it points to live until `leave`.
bool execute(Device* device, Run& run);

// Waits for all queued work, and reports and clears the first failure that a kernel has recorded. Besides ending a
// run, it is called in the middle of one: before a value is read back, and before a callback.
bool wait(Device* device, tc_error* error);

// Around a fallback callback, which works on `run.stream`. They time it as `launch` times a kernel.
bool begin_callback(Run& run, int handle);
bool end_callback(Run& run, int handle);

int thread_count(Device* device);
// How the last profiled run was timed: "wall clock", or for example "CUDA events, less 2.8 us of overhead each".
const char* timing_method(Device* device);

}  // namespace tc
