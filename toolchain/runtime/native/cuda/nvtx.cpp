// NVTX 3 has no library. A tool names one of its own in NVTX_INJECTION64_PATH, whose initialiser asks each client for
// tables of function slots and fills them in. This is the client's half of that protocol, for two functions.
#include "cuda/nvtx.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

namespace tc {
namespace {

constexpr unsigned kCallbacksTable = 1, kVersionTable = 3;
constexpr unsigned kModuleSizes[] = {0, 16, 9, 15, 7, 16, 7};  // none, core, CUDA, OpenCL, CUDA runtime, core 2, sync
constexpr int kModules = sizeof kModuleSizes / sizeof *kModuleSizes, kSlots = 17;
constexpr int kCore = 1, kRangePushA = 9, kRangePop = 11;

struct Tables {
  void* slots[kModules][kSlots];
  void** addresses[kModules][kSlots];
};

// The protocol's callbacks take no context. Set once, and never freed: the tool may outlive this library.
Tables* tables;
pthread_once_t attached = PTHREAD_ONCE_INIT;

int module_table(int module, void**** table, unsigned* size) {
  if (module < kCore || module >= kModules) return 0;
  if (table) *table = tables->addresses[module];
  if (size) *size = kModuleSizes[module];
  return 1;
}

const void* export_table(uint32_t id) {
  static constexpr struct {
    size_t size;
    decltype(&module_table) get;
  } callbacks = {sizeof callbacks, module_table};
  static constexpr struct {
    size_t size;
    uint32_t version, reserved;
    void (*set_tool_version)(uint32_t);
  } version = {sizeof version, 3, 0, [](uint32_t) {}};
  return id == kCallbacksTable ? static_cast<const void*>(&callbacks) : id == kVersionTable ? &version : nullptr;
}

void attach() {
  const char* path = secure_getenv("NVTX_INJECTION64_PATH");
  void* tool = path && *path ? dlopen(path, RTLD_LAZY) : nullptr;
  void* initialize = tool ? dlsym(tool, "InitializeInjectionNvtx2") : nullptr;
  if (!initialize || !(tables = static_cast<Tables*>(calloc(1, sizeof(Tables))))) return;
  for (int module = kCore; module < kModules; ++module) {
    for (unsigned k = 1; k < kModuleSizes[module]; ++k) tables->addresses[module][k] = &tables->slots[module][k];
  }
  bool accepted = reinterpret_cast<int (*)(decltype(&export_table))>(initialize)(export_table);
  if (!accepted || !tables->slots[kCore][kRangePushA] || !tables->slots[kCore][kRangePop]) tables = nullptr;
}

}  // namespace

NvtxRange::NvtxRange(const char* text) {
  pthread_once(&attached, attach);
  if (tables) reinterpret_cast<int (*)(const char*)>(tables->slots[kCore][kRangePushA])(text);
}

NvtxRange::~NvtxRange() {
  if (tables) reinterpret_cast<int (*)()>(tables->slots[kCore][kRangePop])();
}

}  // namespace tc
