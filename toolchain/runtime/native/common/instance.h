// An instance, the weights that instances share, and the locks that keep their calls apart.
#pragma once
#include <pthread.h>
#include <sys/types.h>

#include "common/device.h"
#include "common/host_memory.h"
#include "common/omitted_tensors.h"

namespace tc {

// One copy of the weights. It lasts as long as any of its instances.
struct SharedWeights {
  pthread_mutex_t mutex;      // guards the list of instances. It is never held while waiting for an instance
  pthread_mutex_t replacing;  // held from the start of a replacement to its end
  pid_t process;              // as in an instance
  tc_model* instances;
  int32_t holding_back;      // a replacement waits for the calls in progress, so no other may start
  bool writing;              // it is copying the new weights in
  bool are_partly_replaced;  // the process forked meanwhile, or the copy failed
  FileBytes on_host;         // kept only where the device can read it in place
  FileBytes initial_state;
  char* on_device;
  Device* owner;  // of `on_device`: the first instance's, which stays open after that instance

  char* data() const { return on_device ? on_device : on_host.data; }
};

}  // namespace tc

struct tc_model {
  tc_create_options options;
  pthread_mutex_t mutex;
  pid_t process;                 // in which `mutex` is valid; negated while a forked child is taking the instance over
  pthread_t caller;              // the thread that is inside a call, or 0
  bool changing_state;           // a run, a reset or a write is in progress
  bool state_is_partly_updated;  // the process forked during such a change
  tc::SharedWeights* weights;
  tc_model* next;  // that shares them
  tc::Device* device;
  char* state;
  char* arena;  // which all functions use
  int64_t arena_bytes;
  // Room for one run of any function, so that a run allocates nothing. Inputs come first, then outputs.
  int most_tensors;
  tc_tensor* tensors;          // the caller's, with memory from `omitted` for those that it leaves out
  tc::OmittedTensor* omitted;  // `most_tensors` for each function
  tc_tensor* layouts;
  void** addresses;
  int64_t* byte_counts;
  int64_t* symbols;
  double* microseconds;
  int64_t* counts;
  tc_tensor* operands;
};

namespace tc {

// The initial state follows the weights in their file, less its blank part.
int64_t state_start();
int64_t stored_state_bytes();

void init_mutex(pthread_mutex_t& mutex);

// A forked child has only the thread that forked, so a mutex may be held by one that will never release it. The
// child's first call takes the instance and its weights over, while any other thread of the child waits.
void take_over_if_forked(tc_model& model);

// Whether this thread is inside a call of one of the instances, as a hook or a fallback is.
bool is_inside_call(SharedWeights& weights);

// Takes the instance's mutex and enters its device, or fails with neither done.
bool begin_call(tc_model* model, tc_error* error);
void end_call(tc_model& model);

bool reset_state(tc_model& model, tc_error* error);

// Runs `action` with an error to fill, and turns its result into a status.
template <class Action>
tc_status with_status(tc_error* error, Action action) {
  tc_error ignored;
  if (!error) error = &ignored;
  if (!action(error)) return error->status;
  error->status = TC_OK;
  error->handle = 0;
  error->message[0] = '\0';
  error->key = error->node = "";
  return TC_OK;
}

// Like `with_status`, but `action` runs between `begin_call` and `end_call`.
template <class Action>
tc_status on_instance(tc_model* model, tc_error* error, Action action) {
  return with_status(error, [&](tc_error* error) {
    if (!begin_call(model, error)) return false;
    const bool ok = action(error);
    end_call(*model);
    return ok;
  });
}

// Takes the fields that both the caller's version of a structure and ours have. The others stay zero.
template <class Options>
bool read_options(const Options* given, Options& options, tc_error* error) {
  options = {};
  if (!given) return true;
  if (given->size < sizeof given->size) return fail(error, TC_ERROR_USAGE, "set the options' `size` to their sizeof");
  __builtin_memcpy(&options, given, given->size < sizeof options ? given->size : sizeof options);
  return true;
}

bool check_arena(int64_t bytes, tc_error* error);

}  // namespace tc
