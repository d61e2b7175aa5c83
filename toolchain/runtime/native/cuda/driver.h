// The few calls of the CUDA driver that tc makes. They are looked up at run time, so a build needs no CUDA toolkit.
#pragma once
#include "common/program.h"

namespace tc {

using Handle = void*;  // a context, module, function, stream, event, graph or node
using Result = int;

// CUDA_KERNEL_NODE_PARAMS_v2
struct KernelParams {
  Handle function;
  unsigned grid[3], block[3], shared_bytes;
  void** arguments;
  void* unused[3];
};

// CUlaunchAttribute
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

// CUlaunchConfig
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// CUgraphEdgeData
struct EdgeData {
  unsigned char from_port, to_port, type, reserved[5];
};

// X(member, symbol, parameters...)
#define TC_DRIVER_CALLS(X)                                                                               \
  X(init, cuInit, unsigned)                                                                              \
  X(version, cuDriverGetVersion, int*)                                                                   \
  X(error_text, cuGetErrorString, Result, const char**)                                                  \
  X(device_count, cuDeviceGetCount, int*)                                                                \
  X(get_device, cuDeviceGet, int*, int)                                                                  \
  X(device_name, cuDeviceGetName, char*, int, int)                                                       \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                              \
  X(retain_context, cuDevicePrimaryCtxRetain, Handle*, int)                                              \
  X(release_context, cuDevicePrimaryCtxRelease_v2, int)                                                  \
  X(current_context, cuCtxGetCurrent, Handle*)                                                           \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                           \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                            \
  X(load_module, cuModuleLoadData, Handle*, const void*)                                                 \
  X(unload_module, cuModuleUnload, Handle)                                                               \
  X(get_function, cuModuleGetFunction, Handle*, Handle, const char*)                                     \
  X(set_function_attribute, cuFuncSetAttribute, Handle, int, int)                                        \
  X(allocate, cuMemAlloc_v2, void**, size_t)                                                             \
  X(free, cuMemFree_v2, void*)                                                                           \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                                             \
  X(free_host, cuMemFreeHost, void*)                                                                     \
  X(map_host, cuMemHostGetDevicePointer_v2, void**, void*, unsigned)                                     \
  X(upload, cuMemcpyHtoDAsync_v2, void*, const void*, size_t, Handle)                                    \
  X(download, cuMemcpyDtoHAsync_v2, void*, const void*, size_t, Handle)                                  \
  X(fill, cuMemsetD8Async, void*, unsigned char, size_t, Handle)                                         \
  X(create_stream, cuStreamCreate, Handle*, unsigned)                                                    \
  X(destroy_stream, cuStreamDestroy_v2, Handle)                                                          \
  X(synchronize, cuStreamSynchronize, Handle)                                                            \
  X(is_capturing, cuStreamIsCapturing, Handle, int*)                                                     \
  X(begin_capture, cuStreamBeginCapture_v2, Handle, int)                                                 \
  X(end_capture, cuStreamEndCapture, Handle, Handle*)                                                    \
  X(wait_for_event, cuStreamWaitEvent, Handle, Handle, unsigned)                                         \
  X(create_event, cuEventCreate, Handle*, unsigned)                                                      \
  X(destroy_event, cuEventDestroy_v2, Handle)                                                            \
  X(record_event, cuEventRecord, Handle, Handle)                                                         \
  X(elapsed_milliseconds, cuEventElapsedTime, float*, Handle, Handle)                                    \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                               \
  X(create_graph, cuGraphCreate, Handle*, unsigned)                                                      \
  X(destroy_graph, cuGraphDestroy, Handle)                                                               \
  X(add_kernel, cuGraphAddKernelNode_v2, Handle*, Handle, const Handle*, size_t, const KernelParams*)    \
  X(add_event, cuGraphAddEventRecordNode, Handle*, Handle, const Handle*, size_t, Handle)                \
  X(add_child, cuGraphAddChildGraphNode, Handle*, Handle, const Handle*, size_t, Handle)                 \
  X(patch_child, cuGraphExecChildGraphNodeSetParams, Handle, Handle, Handle)                             \
  X(add_edges, cuGraphAddDependencies_v2, Handle, const Handle*, const Handle*, const EdgeData*, size_t) \
  X(instantiate, cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                       \
  X(destroy_executable, cuGraphExecDestroy, Handle)                                                      \
  X(patch_kernel, cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelParams*)                \
  X(upload_graph, cuGraphUpload, Handle, Handle)                                                         \
  X(launch_graph, cuGraphLaunch, Handle, Handle)

// The compute capability that this library was built for: 90 for sm_90.
int built_capability();

// The newest architecture that tc builds for and a GPU of that capability runs, or 0 if there is none.
int best_architecture(int capability);

struct Driver {
#define TC_DECLARE(member, symbol, ...) Result (*member)(__VA_ARGS__);
  TC_DRIVER_CALLS(TC_DECLARE)
#undef TC_DECLARE

  // Opens $TC_CUDA_DRIVER, or else libcuda.so.1, and initialises it. It is never closed.
  // `oldest_version` is what the model's cubins need, as cuDriverGetVersion counts.
  bool open(int oldest_version, tc_error* error);
  // Finds GPU number `index`, and checks that it can run this library's cubins.
  bool find_device(int index, int& device, int& capability, tc_error* error) const;
  // True for success. Otherwise the error says "cannot <action>", and why.
  bool check(Result result, const char* action, tc_error* error) const;
};

}  // namespace tc
