// The GPU's side of the wrapper: see device.h.
#pragma once
#include "cuda_blas.h"
#include "program.h"

namespace tc {

// When and where a launch's blocks may start.
enum class Start {
  kAfter,  // once the launch ahead has ended
  kEarly,  // sooner, since it waits for that by itself
  // It also asks for all of the L1 cache as shared memory. A multiprocessor changes that split only when it is idle,
  // so kernels that differ in it cannot run side by side.
  kEarlyBeside,
  // With no more blocks than multiprocessors, each block also claims half of that memory. Otherwise early blocks pile
  // up on whichever multiprocessors are free first.
  kEarlySpread,
};

// A kernel compiled under one schedule.
struct Cubin {
  const unsigned char* image;
  int slot;           // counts the library's cubins from 0
  int64_t most_rows;  // the first cubin whose limit is at least `CudaKernel::rows` is the one launched
  int threads;
  int shared_bytes;
  int64_t workspace_bytes;  // zeroed once; if there is any, its address follows the integers
  int64_t scratch_bytes;    // for its programs' descriptions of tensors
  Start start;
  const LibraryProduct* product;  // if not null, cuBLASLt does the work wherever it is installed
  int oldest_driver;  // that loads it, as cuDriverGetVersion counts
};

struct CudaKernel {
  const char* entry;
  const Cubin* cubins;
  int cubin_count;
  int64_t (*rows)(const int64_t* sizes);  // null with one cubin
  bool reports;                           // its last arguments are the latch, the error record and the handle
};

// `integers` are the kernel's own, its sizes first, then the number of blocks.
bool launch(Run& run, int handle, const CudaKernel& kernel, Buffers buffers, Integers integers);

}  // namespace tc
