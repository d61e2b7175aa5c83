// Matrix products by cuBLASLt, for the launches at which tuning found it faster. It is looked up at run time.
#pragma once
#include <stdint.h>

namespace tc {

// result[rows][columns] = left[rows][length] * right[columns][length] + bias[columns], in a 16-bit type.
struct LibraryProduct {
  struct Operand {
    int64_t buffer;  // which of the launch's; negative for a bias that is not there
    int64_t start, stride;
  };
  int64_t bfloat16, rows, columns, length;
  Operand left, right, result, bias;
  int64_t algorithm;  // its position among those that cuBLASLt's heuristics propose
};

constexpr int64_t kLibraryWorkspaceBytes = 4 << 20;

struct PreparedProduct;

// Needs a current context. Null if the library is missing, or has no algorithm for the product.
PreparedProduct* prepare_product(const LibraryProduct& product);
// Queues the product, and returns cuBLAS's status.
int run_product(PreparedProduct* prepared, const uint64_t* buffers, void* workspace, void* stream);
void release_product(PreparedProduct* prepared);

}  // namespace tc
