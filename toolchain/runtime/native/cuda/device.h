// The GPU's side of the wrapper: see device.h.
#pragma once
#include "common/native_kernel.h"
#include "common/program.h"
#include "cuda/blas.h"
#include "cuda/launch_rules.h"

namespace tc {

// A kernel compiled under one schedule.
struct Cubin {
  const unsigned char* image;
  int slot;           // counts the library's cubins from 0
  int64_t most_rows;  // the first cubin whose limit is at least `CudaKernel::rows` is the one launched
  int threads;
  int shared_bytes;
  int64_t workspace_bytes;  // zeroed once; if there is any, its address follows the integers
  int64_t scratch_bytes;    // in which its programs write TMA descriptors
  Start start;
  const LibraryProduct* product;  // if not null, cuBLASLt does the work wherever it is installed
  int oldest_driver;              // that loads it, as cuDriverGetVersion counts
};

struct CudaKernel {
  const char* entry;
  const Cubin* cubins;
  int cubin_count;
  int64_t (*rows)(const int64_t* sizes);  // null with one cubin
  bool reports;                           // it can fail, so it takes the latch, the error record and the handle
  int grid_rank = 1;
};

// `integers` are the kernel's own, its sizes first, then the number of blocks in each dimension of its grid.
bool launch(Run& run, int handle, const CudaKernel& kernel, Buffers buffers, Integers integers);

}  // namespace tc
