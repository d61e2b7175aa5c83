// The parts of the CUDA runtime that launcher.py calls: its launch rules and its use of cuBLASLt.
#include "cuda/blas.cpp"
#include "cuda/launch_rules.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED int tc_model_shared_bytes(const tc::Multiprocessors* gpu, tc::Start start, int used_bytes, int64_t blocks) {
  return tc::launch_shared_bytes(*gpu, start, used_bytes, blocks);
}

EXPORTED int tc_model_configure(decltype(tc::Driver::set_function_attribute) set_attribute, tc::Handle function,
                                const tc::Multiprocessors* gpu, tc::Start start, int used_bytes) {
  return tc::configure_function(set_attribute, function, *gpu, start, used_bytes);
}

EXPORTED int64_t tc_model_workspace_bytes() { return tc::kLibraryWorkspaceBytes; }

EXPORTED void* tc_model_prepare(const tc::LibraryProduct* product) { return tc::prepare_product(*product); }

EXPORTED int tc_model_multiply(tc::PreparedProduct* product, const uint64_t* buffers, void* workspace, void* stream) {
  return tc::run_product(product, buffers, workspace, stream);
}

EXPORTED void tc_model_release(tc::PreparedProduct* product) { tc::release_product(product); }
