// How a replaceable model makes the blocks of weights.bin from its named weights. The compiler generates the tables,
// and replace/ runs them on the host, whatever the model's device. Only a replaceable model links that folder.
#pragma once
#include "common/program.h"
#include "cpu/kernel.h"

namespace tc {

struct PreparedOperand {
  enum Space { kSource, kResult, kArena, kConstants } space;
  int64_t place;  // which of the block's sources, or an offset in bytes
};

struct PreparationStep {
  tc_cpu_kernel* kernel;
  const PreparedOperand* operands;
  int operand_count;
  const int64_t* sizes;
};

// Blocks of equal layers share one.
struct Recipe {
  const PreparationStep* steps;
  int step_count;
  int64_t arena_bytes;
  // If each element of the result comes from one element of one source: its size. Otherwise 0.
  int separable_bytes;
};

// A weight, as the position of its first name in tc_model_info.weights, or else an offset in the constants.
struct BlockSource {
  int32_t weight;  // or -1
  int64_t offset;
};

struct StoredBlock {
  int64_t offset, bytes;  // in weights.bin
  const Recipe* recipe;   // null for a copy of its one source
  const BlockSource* sources;
  int source_count;
};

struct Preparation {
  const StoredBlock* blocks;
  int block_count;
  const int32_t* first_names;  // for each of tc_model_info.weights: the first that is tied to it
  const char* constants;
  bool (*load)(tc_model& model, const tc_named_tensor* tensors, int count, tc_error* error);
  bool (*prepare)(int block, const tc_named_tensor* tensors, int count, char* data, tc_error* error);
};

bool load_named_weights(tc_model& model, const tc_named_tensor* tensors, int count, tc_error* error);
bool prepare_one_block(int block, const tc_named_tensor* tensors, int count, char* data, tc_error* error);

}  // namespace tc
