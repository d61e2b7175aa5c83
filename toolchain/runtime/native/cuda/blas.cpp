// cuBLASLt is column-major, so it is asked for the transposed result: right * transpose(left).
#include "cuda/blas.h"

#include <dlfcn.h>
#include <stdlib.h>

#include <initializer_list>

namespace tc {

struct Heuristic {  // cublasLtMatmulHeuristicResult_t
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status, unused[5];
};

namespace {

constexpr int kFloat32 = 0, kFloat16 = 2, kBfloat16 = 14, kComputeFloat32 = 68;
constexpr int kTransposeFirst = 3, kEpilogue = 7, kBiasPointer = 8, kAddBias = 4;
constexpr int kMostWorkspace = 1, kReductionSchemes = 3, kReduceInFloat32 = 2, kFirstAlignment = 5, kLastAlignment = 8;
constexpr int kMostHeuristics = 8;

// X(member, symbol, parameters...)
#define TC_BLAS_CALLS(X)                                                                                              \
  X(create, cublasLtCreate, void**)                                                                                   \
  X(destroy, cublasLtDestroy, void*)                                                                                  \
  X(create_operation, cublasLtMatmulDescCreate, void**, int, int)                                                     \
  X(set_operation, cublasLtMatmulDescSetAttribute, void*, int, const void*, size_t)                                   \
  X(destroy_operation, cublasLtMatmulDescDestroy, void*)                                                              \
  X(create_layout, cublasLtMatrixLayoutCreate, void**, int, uint64_t, uint64_t, int64_t)                              \
  X(destroy_layout, cublasLtMatrixLayoutDestroy, void*)                                                               \
  X(create_preferences, cublasLtMatmulPreferenceCreate, void**)                                                       \
  X(set_preference, cublasLtMatmulPreferenceSetAttribute, void*, int, const void*, size_t)                            \
  X(destroy_preferences, cublasLtMatmulPreferenceDestroy, void*)                                                      \
  X(get_heuristics, cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, Heuristic*, \
    int*)                                                                                                             \
  X(multiply, cublasLtMatmul, void*, void*, const float*, uint64_t, void*, uint64_t, void*, const float*, uint64_t,   \
    void*, uint64_t, void*, const uint64_t*, void*, size_t, void*)

// Never closed: the library starts threads of its own.
void* open_library() {
  const char* chosen = secure_getenv("TC_CUBLASLT");
  if (chosen && *chosen) return dlopen(chosen, RTLD_NOW | RTLD_LOCAL);
  for (int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | only_if_loaded)) return library;
    }
  }
  return nullptr;
}

}  // namespace

struct PreparedProduct {
#define TC_DECLARE(member, symbol, ...) int (*member)(__VA_ARGS__);
  TC_BLAS_CALLS(TC_DECLARE)
#undef TC_DECLARE
  LibraryProduct product;
  void *handle, *operation, *left, *right, *result, *preferences;
  Heuristic chosen;

  bool look_up(void* library) {
#define TC_LOOK_UP(member, symbol, ...) \
  if (!(member = reinterpret_cast<decltype(member)>(dlsym(library, #symbol)))) return false;
    TC_BLAS_CALLS(TC_LOOK_UP)
#undef TC_LOOK_UP
    return true;
  }

  bool describe() {
    const LibraryProduct& p = product;
    const int type = p.bfloat16 ? kBfloat16 : kFloat16, transpose = 1;
    return !create(&handle) && !create_operation(&operation, kComputeFloat32, kFloat32) &&
           !set_operation(operation, kTransposeFirst, &transpose, sizeof transpose) &&
           (p.bias.buffer < 0 || !set_operation(operation, kEpilogue, &kAddBias, sizeof kAddBias)) &&
           !create_layout(&right, type, p.length, p.columns, p.right.stride) &&
           !create_layout(&left, type, p.length, p.rows, p.left.stride) &&
           !create_layout(&result, type, p.columns, p.rows, p.result.stride);
  }

  bool choose() {
    const uint32_t alignment = 16;
    if (create_preferences(&preferences) ||
        set_preference(preferences, kMostWorkspace, &kLibraryWorkspaceBytes, sizeof(int64_t)) ||
        set_preference(preferences, kReductionSchemes, &kReduceInFloat32, sizeof kReduceInFloat32)) {
      return false;
    }
    for (int attribute = kFirstAlignment; attribute <= kLastAlignment; ++attribute) {
      if (set_preference(preferences, attribute, &alignment, sizeof alignment)) return false;
    }
    Heuristic heuristics[kMostHeuristics];
    int count = 0;
    if (get_heuristics(handle, operation, right, left, result, result, preferences, kMostHeuristics, heuristics,
                       &count) ||
        !count) {
      return false;
    }
    chosen = heuristics[product.algorithm < count ? product.algorithm : 0];
    return chosen.status == 0;
  }
};

PreparedProduct* prepare_product(const LibraryProduct& product) {
  void* library = open_library();
  auto* prepared = library ? static_cast<PreparedProduct*>(calloc(1, sizeof(PreparedProduct))) : nullptr;
  if (!prepared) return nullptr;
  prepared->product = product;
  if (prepared->look_up(library) && prepared->describe() && prepared->choose()) return prepared;
  release_product(prepared);
  return nullptr;
}

int run_product(PreparedProduct* prepared, const uint64_t* buffers, void* workspace, void* stream) {
  PreparedProduct& p = *prepared;
  auto address = [&](const LibraryProduct::Operand& operand) { return buffers[operand.buffer] + 2 * operand.start; };
  if (p.product.bias.buffer >= 0) {
    const uint64_t bias = address(p.product.bias);
    if (int status = p.set_operation(p.operation, kBiasPointer, &bias, sizeof bias)) return status;
  }
  const float one = 1, zero = 0;
  const uint64_t result = address(p.product.result);
  return p.multiply(p.handle, p.operation, &one, address(p.product.right), p.right, address(p.product.left), p.left,
                    &zero, result, p.result, result, p.result, p.chosen.algorithm, workspace, kLibraryWorkspaceBytes,
                    stream);
}

void release_product(PreparedProduct* p) {
  if (!p) return;
  if (p->preferences) p->destroy_preferences(p->preferences);
  for (void* layout : {p->left, p->right, p->result}) {
    if (layout) p->destroy_layout(layout);
  }
  if (p->operation) p->destroy_operation(p->operation);
  if (p->handle) p->destroy(p->handle);
  free(p);
}

}  // namespace tc
