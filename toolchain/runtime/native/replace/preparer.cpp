#include "replace/preparer.h"

#include <alloca.h>
#include <stdio.h>
#include <string.h>

#include "common/arrays.h"
#include "common/checks.h"
#include "common/host_memory.h"

namespace tc {
namespace {

constexpr int64_t kSlack = 256;  // so that no allocation is empty

int64_t weight_bytes(int weight) {
  const tc_port& port = program.info.weights[weight];
  return span_bytes(tc_contiguous(nullptr, port.dtype, port.rank, port.shape));
}

}  // namespace

Preparer::~Preparer() {
  if (pool_.workers) stop_pool(pool_);
  free(weights_);
}

bool Preparer::open(const tc_named_tensor* tensors, int count, int threads, tc_error* error) {
  const tc_model_info& info = program.info;
  if (!check_named_tensors("the weight", info.weights, info.weight_count, tensors, count, error) ||
      !allocate_zeros(weights_, info.weight_count, error)) {
    return false;
  }
  for (int k = 0; k < count; ++k) {
    const int first = program.preparation->first_names[find_port(info.weights, info.weight_count, tensors[k].name)];
    const tc_tensor* const earlier = weights_[first];
    const void* const data = tensors[k].tensor.data;
    if (earlier && earlier->data != data && memcmp(earlier->data, data, weight_bytes(first)) != 0) {
      return fail(error, TC_ERROR_INPUT, "the weights '%s' and '%s' are one tensor in this build, but differ",
                  info.weights[first].name, tensors[k].name);
    }
    weights_[first] = &tensors[k].tensor;
  }
  cpu_.threads = threads > 0 ? threads : available_processors();
  cpu_.parallel_on = [](tc_cpu* cpu, int64_t threads, int64_t count, tc_task* task, const void* context) {
    run_tasks(reinterpret_cast<Preparer*>(cpu)->pool_, threads, count, task, context);
  };
  cpu_.parallel = [](tc_cpu* cpu, int64_t count, tc_task* task, const void* context) {
    cpu->parallel_on(cpu, cpu->threads, count, task, context);
  };
  cpu_.fail = [](tc_cpu* cpu, int, int64_t) {  // a recipe has no checks, so only the heap can refuse a kernel
    __atomic_store_n(&reinterpret_cast<Preparer*>(cpu)->failed_, true, __ATOMIC_RELAXED);
  };
  return start_pool(pool_, cpu_.threads, error);
}

int Preparer::count_weights(const StoredBlock& block, bool is_given) const {
  int count = 0;
  for (int k = 0; k < block.source_count; ++k) {
    const int weight = block.sources[k].weight;
    count += weight >= 0 && (weights_[weight] != nullptr) == is_given;
  }
  return count;
}

bool Preparer::check_complete(const StoredBlock* blocks, int count, tc_error* error) const {
  char names[sizeof error->message] = "", name[sizeof names];
  for (const StoredBlock* block = blocks; block < blocks + count; ++block) {
    if (!given(*block) || !missing(*block) || block->recipe->separable_bytes) continue;
    for (int k = 0; k < block->source_count; ++k) {
      const int weight = block->sources[k].weight;
      if (weight < 0 || weights_[weight]) continue;
      snprintf(name, sizeof name, " '%s'", program.info.weights[weight].name);
      if (!strstr(names, name)) strncat(names, name, sizeof names - strlen(names) - 1);
    }
  }
  return !names[0] || fail(error, TC_ERROR_INPUT, "the build folds these weights with others; it also needs%s", names);
}

bool Preparer::prepare(const StoredBlock& block, char* data, tc_error* error) {
  if (missing(block)) return prepare_part(block, data, error);
  if (block.recipe) return run(block, nullptr, data, error);
  memcpy(data, weights_[block.sources[0].weight]->data, block.bytes);
  return true;
}

bool Preparer::run(const StoredBlock& block, const char* in_place_of_missing, char* result, tc_error* error) {
  const Recipe& recipe = *block.recipe;
  const char* const constants = program.preparation->constants;
  char* const arena = static_cast<char*>(allocate_host(recipe.arena_bytes + kSlack, error));
  if (!arena) return false;
  auto address = [&](const PreparedOperand& operand) -> const void* {
    if (operand.space == PreparedOperand::kResult) return result;
    if (operand.space == PreparedOperand::kArena) return arena + operand.place;
    if (operand.space == PreparedOperand::kConstants) return constants + operand.place;
    const BlockSource& source = block.sources[operand.place];
    if (source.weight < 0) return constants + source.offset;
    return weights_[source.weight] ? weights_[source.weight]->data : in_place_of_missing;
  };
  int most = 0;
  for (int k = 0; k < recipe.step_count; ++k) most = maximum(most, recipe.steps[k].operand_count);
  void** const buffers = static_cast<void**>(alloca(most * sizeof(void*)));
  for (const PreparationStep* step = recipe.steps; !failed_ && step < recipe.steps + recipe.step_count; ++step) {
    for (int k = 0; k < step->operand_count; ++k) buffers[k] = const_cast<void*>(address(step->operands[k]));
    step->kernel(&cpu_, buffers, step->sizes);
  }
  free(arena);
  return !failed_ || fail(error, TC_ERROR_MEMORY, "out of memory while preparing the weights");
}

// Runs the recipe with no bit set in the missing weights, and again with every bit set. An element that comes out the
// same both times comes from none of them. The others keep their old bytes.
bool Preparer::prepare_part(const StoredBlock& block, char* data, tc_error* error) {
  int64_t largest = 0;
  for (int k = 0; k < block.source_count; ++k) {
    const int weight = block.sources[k].weight;
    if (weight >= 0 && !weights_[weight]) largest = maximum(largest, weight_bytes(weight));
  }
  const int64_t stride = (block.bytes + kSlack - 1) / kSlack * kSlack;
  char* const memory = static_cast<char*>(allocate_host(2 * stride + largest + kSlack, error));
  if (!memory) return false;
  char *const with_zeros = memory, *const with_ones = memory + stride, *const filler = memory + 2 * stride;
  const bool ok = run(block, static_cast<char*>(memset(filler, 0, largest)), with_zeros, error) &&
                  run(block, static_cast<char*>(memset(filler, -1, largest)), with_ones, error);
  const int size = block.recipe->separable_bytes;
  for (int64_t start = 0; ok && start < block.bytes; start += size) {
    bool same = true;
    for (int k = 0; k < size; ++k) same &= with_zeros[start + k] == with_ones[start + k];
    for (int k = 0; same && k < size; ++k) data[start + k] = with_zeros[start + k];
  }
  free(memory);
  return ok;
}

bool prepare_one_block(int block, const tc_named_tensor* tensors, int count, char* data, tc_error* error) {
  if (block < 0 || block >= program.preparation->block_count || !data) {
    return fail(error, TC_ERROR_USAGE, "there is no block %d, or no room for it", block);
  }
  const StoredBlock& stored = program.preparation->blocks[block];
  Preparer preparer;
  return preparer.open(tensors, count, 0, error) && preparer.check_complete(&stored, 1, error) &&
         (!preparer.given(stored) || preparer.prepare(stored, data, error));
}

}  // namespace tc
