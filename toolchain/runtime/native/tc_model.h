/* The C interface of a model compiled by tc. Every model.so exports these functions and nothing else.
 *
 * Later versions only add declarations. Structures that begin with `size` may grow at their end: zero them and set
 * `size` to their sizeof. The others never change.
 */
#ifndef TC_MODEL_H
#define TC_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TC_API __attribute__((visibility("default")))
#define TC_ABI_VERSION 4
#define TC_MAX_RANK 16
#define TC_DYNAMIC (-1) /* a size or stride that is not known yet */

typedef int32_t tc_status;
enum {
  TC_OK = 0,
  TC_ERROR_USAGE = 1,     /* a null pointer, bad options, an output that is too small */
  TC_ERROR_INPUT = 2,     /* the inputs do not fit the model; no kernel has run */
  TC_ERROR_ASSERTION = 3, /* an assertion of the model failed */
  TC_ERROR_INDEX = 4,     /* an index taken from the data was out of range */
  TC_ERROR_CALLBACK = 5,  /* the fallback callback is missing, or failed */
  TC_ERROR_MEMORY = 6,
  TC_ERROR_WEIGHTS = 7, /* the weights file is missing, too short, damaged or another model's */
  TC_ERROR_DEVICE = 8,  /* the wrong processor or GPU, no driver, or a driver error */
  TC_ERROR_STOPPED = 9  /* tc_run_options.should_stop asked for it */
};

typedef int32_t tc_dtype;
enum {
  TC_BOOL = 1,
  TC_UINT8 = 2,
  TC_UINT16 = 3,
  TC_UINT32 = 4,
  TC_UINT64 = 5,
  TC_INT8 = 6,
  TC_INT16 = 7,
  TC_INT32 = 8,
  TC_INT64 = 9,
  TC_FLOAT16 = 10,
  TC_BFLOAT16 = 11,
  TC_FLOAT32 = 12,
  TC_FLOAT64 = 13,
  TC_COMPLEX32 = 14,
  TC_COMPLEX64 = 15,
  TC_COMPLEX128 = 16,
  TC_FLOAT8_E4M3FN = 17,
  TC_FLOAT8_E5M2 = 18
};

/* Filled in by a call that fails. Every function accepts NULL in its place. */
typedef struct tc_error {
  tc_status status;
  int32_t handle;   /* of the launch that failed, or 0 */
  const char* key;  /* "name:handle" of that launch, or "" */
  const char* node; /* the graph node whose check failed, or "" */
  char message[1000];
} tc_error;

/* A tensor in the memory of the model's device. Strides count elements. */
typedef struct tc_tensor {
  void* data;    /* aligned to 16 bytes on CUDA, and to the element size on the CPU */
  int64_t bytes; /* of an output: the room at `data`. Not read for an input. */
  tc_dtype dtype;
  int32_t rank;
  int64_t shape[TC_MAX_RANK];
  int64_t strides[TC_MAX_RANK];
} tc_tensor;

/* An input or output, as far as it is known without a call. */
typedef struct tc_port {
  const char* name;
  tc_dtype dtype;
  int32_t rank;
  int32_t mutated; /* a run writes to this input */
  int32_t reserved;
  int64_t shape[TC_MAX_RANK];   /* TC_DYNAMIC where it varies */
  int64_t strides[TC_MAX_RANK]; /* likewise */
} tc_port;

/* One function of the model. Launches, weights and state are the whole model's. */
typedef struct tc_model_info {
  size_t size;
  const char* device; /* "cpu" or "cuda" */
  const char* arch;
  const tc_port* inputs;
  const tc_port* outputs;
  const char* const* launch_keys; /* that of handle h is at h - 1 */
  int32_t input_count;
  int32_t output_count;
  int32_t launch_count;
  int32_t needs_fallback; /* tc_create_options.fallback must be set */
  int64_t weight_bytes;
  int64_t state_bytes;
  int64_t weights_crc32; /* since version 2: that of weights.bin, or negative if the library does not know it */
  /* Since version 3. So many of the last inputs and outputs may be left out of a call: see tc_model_run. */
  int32_t optional_input_count;
  int32_t optional_output_count;
  const char* name; /* of the function */
  int32_t function_count;
  int32_t state_count;
  const tc_port* states;  /* the buffers that calls write, under the module's own names */
  const tc_port* weights; /* those of its state_dict, if it was built with --replaceable */
  int32_t weight_count;
  int32_t is_replaceable;
} tc_model_info;

/* Since version 3. A row-major tensor in the host's memory, under a name of tc_model_info's states or weights. */
typedef struct tc_named_tensor {
  const char* name;
  tc_tensor tensor; /* its `bytes` is not read */
} tc_named_tensor;

/* An operator that tc did not compile. Its tensors are contiguous; the callback fills the outputs. */
typedef struct tc_fallback_call {
  size_t size;
  const char* key;
  const char* call; /* JSON: the operator and its arguments */
  const tc_tensor* inputs;
  const tc_tensor* outputs;
  int32_t input_count;
  int32_t output_count;
  void* stream; /* on CUDA, the stream to work on */
} tc_fallback_call;

/* Returns 0, or writes a message of at most `capacity` bytes, its terminator included, and returns another value. */
typedef int32_t tc_fallback(void* user, const tc_fallback_call* call, char* message, size_t capacity);

/* Called at the end of a profiled run for each launch site that ran: `count` times, for `microseconds` in all. */
typedef void tc_profiler(void* user, int32_t handle, const char* key, int64_t count, double microseconds);

/* A kernel or a fallback that is about to run. It and its arrays live until the end hook returns, and its strings as
 * long as the library. Tensors are as the kernel sees them: weights are packed, and intermediate results lie in the
 * arena. A size that the data has yet to decide is TC_DYNAMIC.
 */
typedef struct tc_launch {
  size_t size;
  const char* name;
  const char* key;          /* "name:handle" */
  const tc_tensor* inputs;  /* those that it only reads */
  const tc_tensor* outputs; /* those that it writes */
  int32_t input_count;
  int32_t output_count;
  int32_t handle;
  int32_t reserved;
  int64_t grid[3]; /* a CUDA kernel's blocks; otherwise zeros */
  void* stream;
  /* Since version 3. The integers that a kernel takes after its tensors, its size parameters first. */
  const int64_t* integers;
  int64_t integer_count;
} tc_launch;

/* Called around each launch; on CUDA, around queueing it. The end gets what the begin returned, and comes even if the
 * launch fails.
 */
typedef void* tc_launch_begin(void* user, const tc_launch* launch);
typedef void tc_launch_end(void* user, const tc_launch* launch, void* context);

/* Called about every 50 ms while a run is in a loop. A result other than 0 ends the run with TC_ERROR_STOPPED. */
typedef int32_t tc_should_stop(void* user);

enum {
  TC_CREATE_COPY_WEIGHTS = 1,   /* on the CPU, read the weights into private huge pages instead of mapping the file */
  TC_CREATE_NO_CUDA_GRAPHS = 2, /* launch kernels one by one */
  TC_CREATE_NO_CHECKSUM = 4     /* trust the weights file without reading all of it */
};

typedef struct tc_create_options {
  size_t size;
  const char* weights_path; /* weights.bin; may be NULL if the model has neither weights nor state */
  int64_t weights_offset;   /* where the weights start in that file; they can be mapped if it is a multiple of 256 */
  int32_t threads;          /* on the CPU; 0 takes every processor that the process may use */
  int32_t device_index;     /* on CUDA */
  uint64_t flags;           /* TC_CREATE_* */
  tc_fallback* fallback;
  void* fallback_user;
} tc_create_options;

enum {
  TC_RUN_WAIT = 1 /* finish with tc_model_wait */
};

typedef struct tc_run_options {
  size_t size;
  void* stream;          /* on CUDA, a CUstream of the device's primary context; NULL is the default stream */
  uint64_t flags;        /* TC_RUN_* */
  tc_profiler* profiler; /* if set, launches run one at a time and are timed, and the run waits */
  void* profiler_user;
  /* Since version 2. Either hook may be NULL. A CUDA run with hooks launches its kernels without a graph. */
  tc_launch_begin* launch_begin;
  tc_launch_end* launch_end;
  void* launch_user;
  tc_should_stop* should_stop; /* since version 3; may be NULL */
  void* should_stop_user;
} tc_run_options;

/* An instance: state, arena and threads. Calls on one instance take turns, and those on others run beside them. */
typedef struct tc_model tc_model;

/* The TC_ABI_VERSION that the library was built with. */
TC_API int32_t tc_abi_version(void);

TC_API const tc_model_info* tc_model_describe(void);

/* Checks the count, dtypes, ranks and shapes of `inputs`, and reads nothing else of them.
 *
 * Fills every field but `data` of `layouts` (one per input, may be NULL) with the layout that a run requires, and of
 * `outputs` (may be NULL) with what it will produce. An output's `bytes` is an upper bound: allocate that much. Sizes
 * and strides that depend on the data are TC_DYNAMIC until the run. Optional inputs and outputs may be left out, as for
 * tc_model_run.
 */
TC_API tc_status tc_model_layout(const tc_tensor* inputs, int32_t input_count, tc_tensor* layouts, tc_tensor* outputs,
                                 int32_t output_count, tc_error* error);

TC_API tc_status tc_model_create(const tc_create_options* options, tc_model** model, tc_error* error);

/* Waits for the instance's work and stops its threads. Call it before unloading the library. Accepts NULL. */
TC_API void tc_model_destroy(tc_model* model);

/* Reads `data` and `bytes` of each output, and fills in its dtype, rank, shape and strides. `options` may be NULL.
 *
 * Outputs and mutated inputs must overlap no other tensor of the call. On CUDA the work is only queued on the stream.
 * After a failure the instance is still usable.
 *
 * To leave out optional inputs or outputs, pass a smaller count: nothing past it is read or written. An optional tensor
 * that is all zeros, or is described but has NULL for its `data`, is left out too.
 */
TC_API tc_status tc_model_run(tc_model* model, const tc_tensor* inputs, int32_t input_count, tc_tensor* outputs,
                              int32_t output_count, const tc_run_options* options, tc_error* error);

/* Waits for queued runs, and reports the first check that failed on the device since the last wait. */
TC_API tc_status tc_model_wait(tc_model* model, tc_error* error);

/* Gives the state its initial values again. */
TC_API tc_status tc_model_reset(tc_model* model, tc_error* error);

/* Since version 3, down to tc_model_prepare_block. Functions count from 0, which is the one that the calls above mean.
 * tc_model_describe_function returns NULL, and tc_model_find_function -1, if there is no such function.
 */
TC_API const tc_model_info* tc_model_describe_function(int32_t function);
TC_API int32_t tc_model_find_function(const char* name);
TC_API tc_status tc_model_layout_function(int32_t function, const tc_tensor* inputs, int32_t input_count,
                                          tc_tensor* layouts, tc_tensor* outputs, int32_t output_count,
                                          tc_error* error);
TC_API tc_status tc_model_run_function(tc_model* model, int32_t function, const tc_tensor* inputs, int32_t input_count,
                                       tc_tensor* outputs, int32_t output_count, const tc_run_options* options,
                                       tc_error* error);

/* Makes an instance that shares the weights of `model`, and has the initial state. They may be destroyed in any order.
 * With NULL for `options` it takes those of `model`. It always takes its weights and its GPU.
 */
TC_API tc_status tc_model_create_instance(tc_model* model, const tc_create_options* options, tc_model** instance,
                                          tc_error* error);

/* Copy some or all of the state to or from the host, between two runs. If a tensor does not fit, nothing is copied. */
TC_API tc_status tc_model_read_state(tc_model* model, const tc_named_tensor* tensors, int32_t count, tc_error* error);
TC_API tc_status tc_model_write_state(tc_model* model, const tc_named_tensor* tensors, int32_t count, tc_error* error);

/* Starts the instance's random numbers afresh from `seed`. A new or reset instance has the seed 0. */
TC_API tc_status tc_model_seed(tc_model* model, uint64_t seed, tc_error* error);

/* Replaces some or all of the weights, in every instance that shares them. A run sees the old ones or the new ones.
 * If a tensor does not fit, or others are needed with it, nothing changes. A state's name sets its initial value.
 */
TC_API tc_status tc_model_load_weights(tc_model* model, const tc_named_tensor* tensors, int32_t count, tc_error* error);

/* Makes one block of weights.bin, as weights.json numbers them, with no instance and on any processor of the library's
 * family. `data` holds the block's old bytes, which are kept where they come from a tensor that is not given.
 */
TC_API tc_status tc_model_prepare_block(int32_t block, const tc_named_tensor* tensors, int32_t count, void* data,
                                        tc_error* error);

/* The threads that a run uses on the CPU, the caller's included. */
TC_API int32_t tc_model_threads(tc_model* model);

/* How the last profiled run was timed, in words. Valid until the instance's next call. */
TC_API const char* tc_model_timing_method(tc_model* model);

/* Device memory, for callers with no CUDA library of their own. Copies follow the last run, and are synchronous. */
TC_API tc_status tc_model_allocate(tc_model* model, int64_t bytes, void** data, tc_error* error);
TC_API void tc_model_free(tc_model* model, void* data);
TC_API tc_status tc_model_upload(tc_model* model, void* device, const void* host, int64_t bytes, tc_error* error);
TC_API tc_status tc_model_download(tc_model* model, void* host, const void* device, int64_t bytes, tc_error* error);

/* Describes row-major data. A rank beyond TC_MAX_RANK is kept, so that the model refuses it. */
static inline tc_tensor tc_contiguous(void* data, tc_dtype dtype, int32_t rank, const int64_t* shape) {
  tc_tensor tensor = {data, 0, dtype, rank, {0}, {0}};
  int64_t step = 1;
  int32_t d;
  for (d = (rank < TC_MAX_RANK ? rank : TC_MAX_RANK) - 1; d >= 0; --d) {
    tensor.shape[d] = shape[d];
    tensor.strides[d] = step;
    step *= shape[d];
  }
  return tensor;
}

#ifdef __cplusplus
}
#endif
#endif
