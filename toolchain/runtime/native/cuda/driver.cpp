#include "cuda/driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

namespace tc {
namespace {

constexpr Result kOutOfMemory = 2;
constexpr int kMajorAttribute = 75, kMinorAttribute = 76;
constexpr int kOldestDriver = 12030;                                        // the first with all of TC_DRIVER_CALLS
constexpr int kArchitectures[] = {80, 86, 87, 89, 90, 100, 103, 120, 121};  // that `tc build --arch` takes, in order
constexpr int kTegra = 87;

// A driver's version in words, for messages.
struct DriverName {
  char text[96];

  explicit DriverName(int version) {
    const char* release = version == 12030   ? " (release 545 or later)"
                          : version == 13000 ? " (release 580 or later)"
                                             : "";
    snprintf(text, sizeof text, "an NVIDIA driver for CUDA %d.%d or newer%s", version / 1000, version % 1000 / 10,
             release);
  }
};

// Cubins for sm_8x run on later GPUs of that family, but Tegra shares none with the others. From sm_90 on, cubins use
// instructions that only their own architecture has.
bool runs_on(int built, int gpu) {
  return built == gpu || (built / 10 == 8 && gpu / 10 == 8 && built < gpu && built != kTegra && gpu != kTegra);
}

template <class Function>
bool look_up(void* library, const char* symbol, Function& function, const DriverName& needed, tc_error* error) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  return function || fail(error, TC_ERROR_DEVICE, "the NVIDIA driver is too old (it lacks %s): this model needs %s",
                          symbol, needed.text);
}

}  // namespace

int built_capability() { return atoi(program.info.arch + sizeof "sm_" - 1); }

int best_architecture(int capability) {
  int best = 0;
  for (int architecture : kArchitectures) {
    if (runs_on(architecture, capability)) best = architecture;
  }
  return best;
}

bool Driver::open(int oldest_version, tc_error* error) {
  if (oldest_version < kOldestDriver) oldest_version = kOldestDriver;
  const DriverName needed(oldest_version);
  const char* chosen = secure_getenv("TC_CUDA_DRIVER");
  void* library = dlopen(chosen && *chosen ? chosen : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    return fail(error, TC_ERROR_DEVICE,
                "this model needs an %s GPU and %s, but no driver was found (%s). To run it on this machine, "
                "build it with --device cpu",
                program.info.arch, needed.text, dlerror());
  }
#define TC_LOOK_UP(member, symbol, ...) \
  if (!look_up(library, #symbol, member, needed, error)) return false;
  TC_DRIVER_CALLS(TC_LOOK_UP)
#undef TC_LOOK_UP
  int found = 0;
  if (!check(version(&found), "ask the CUDA driver for its version", error)) return false;
  if (found < oldest_version) {
    const bool by_ptxas = found >= kOldestDriver;
    return fail(error, TC_ERROR_DEVICE, "this model needs %s, but this one is for CUDA %d.%d: upgrade the driver%s",
                needed.text, found / 1000, found % 1000 / 10,
                by_ptxas ? ", or build the model with a Triton whose ptxas is as old as the driver" : "");
  }
  return check(init(0), "start the CUDA driver, which this model needs", error);
}

bool Driver::find_device(int index, int& device, int& capability, tc_error* error) const {
  int count = 0, major = 0, minor = 0;
  char name[256] = "";
  if (!check(device_count(&count), "count the GPUs", error)) return false;
  if (index < 0 || index >= count) {
    return fail(error, TC_ERROR_DEVICE, "there is no GPU number %d: the driver sees %d", index, count);
  }
  auto asked = [&](Result result) { return check(result, "query the GPU", error); };
  if (!asked(get_device(&device, index)) || !asked(device_name(name, sizeof name, device)) ||
      !asked(device_attribute(&major, kMajorAttribute, device)) ||
      !asked(device_attribute(&minor, kMinorAttribute, device))) {
    return false;
  }
  capability = 10 * major + minor;
  if (runs_on(built_capability(), capability)) return true;
  char advice[96] = "tc does not build for that architecture, so use another GPU or --device cpu";
  if (const int best = best_architecture(capability))
    snprintf(advice, sizeof advice, "build it with --arch sm_%d", best);
  return fail(error, TC_ERROR_DEVICE, "this model was built for %s, but GPU %d (%s) is sm_%d: %s", program.info.arch,
              index, name, capability, advice);
}

bool Driver::check(Result result, const char* action, tc_error* error) const {
  if (result == 0) return true;
  const char* text = nullptr;
  error_text(result, &text);
  return fail(error, result == kOutOfMemory ? TC_ERROR_MEMORY : TC_ERROR_DEVICE, "cannot %s: %s (CUDA error %d)",
              action, text ? text : "unknown error", result);
}

}  // namespace tc
