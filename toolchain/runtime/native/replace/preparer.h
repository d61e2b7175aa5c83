// Runs a model's recipes on tensors that a caller has named.
#pragma once
#include "common/preparation.h"
#include "cpu/pool.h"

namespace tc {

class Preparer {
 public:
  Preparer() = default;
  Preparer(const Preparer&) = delete;
  ~Preparer();

  // Checks the tensors, which must outlive this, and starts the threads. With 0 it takes every processor.
  bool open(const tc_named_tensor* tensors, int count, int threads, tc_error* error);

  // How many of the block's sources are weights that were given, and how many are weights that were not.
  int given(const StoredBlock& block) const { return count_weights(block, true); }
  int missing(const StoredBlock& block) const { return count_weights(block, false); }

  // Fails, with the names that it lacks, if one of these blocks has some of its weights but cannot do without the rest.
  bool check_complete(const StoredBlock* blocks, int count, tc_error* error) const;

  // If some of the block's weights are missing, `data` must hold its old bytes.
  bool prepare(const StoredBlock& block, char* data, tc_error* error);

 private:
  int count_weights(const StoredBlock& block, bool is_given) const;
  bool run(const StoredBlock& block, const char* in_place_of_missing, char* result, tc_error* error);
  bool prepare_part(const StoredBlock& block, char* data, tc_error* error);

  tc_cpu cpu_ = {};  // first, so that a kernel's `tc_cpu*` is also the preparer
  Pool pool_ = {};
  bool failed_ = false;
  const tc_tensor** weights_ = nullptr;  // by first name; null if it was not given
};

}  // namespace tc
