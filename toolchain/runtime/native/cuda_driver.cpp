#include "cuda_driver.h"

#include <dlfcn.h>
#include <stdlib.h>

namespace tc {
namespace {

constexpr Result kOutOfMemory = 2;
constexpr int kMajorAttribute = 75, kMinorAttribute = 76;
constexpr char kDriverNeeded[] = "an NVIDIA driver for CUDA 12.3 or newer (release 545 or later)";

template <class Function>
bool look_up(void* library, const char* symbol, Function& function, tc_error* error) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  return function || fail(error, TC_ERROR_DEVICE, "the NVIDIA driver is too old (it lacks %s): this model needs %s",
                          symbol, kDriverNeeded);
}

}  // namespace

int built_capability() { return atoi(program.info.arch + sizeof "sm_" - 1); }

bool Driver::open(tc_error* error) {
  const char* chosen = secure_getenv("TC_CUDA_DRIVER");
  void* library = dlopen(chosen && *chosen ? chosen : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    return fail(error, TC_ERROR_DEVICE,
                "this model needs an %s GPU and %s, but no driver was found (%s). To run it on this machine, "
                "build it with --device cpu",
                program.info.arch, kDriverNeeded, dlerror());
  }
#define TC_LOOK_UP(member, symbol, ...) \
  if (!look_up(library, #symbol, member, error)) return false;
  TC_DRIVER_CALLS(TC_LOOK_UP)
#undef TC_LOOK_UP
  return check(init(0), "start the CUDA driver, which this model needs", error);
}

bool Driver::find_device(int index, int& device, tc_error* error) const {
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
  // From sm_90 on, cubins use instructions that only their own architecture has.
  const int built = built_capability(), found = 10 * major + minor;
  return found == built || (major == 8 && built >= 80 && built < found) ||
         fail(error, TC_ERROR_DEVICE, "this model was built for %s, but GPU %d (%s) is sm_%d: build it with --arch sm_%d",
              program.info.arch, index, name, found, found);
}

bool Driver::check(Result result, const char* action, tc_error* error) const {
  if (result == 0) return true;
  const char* text = nullptr;
  error_text(result, &text);
  return fail(error, result == kOutOfMemory ? TC_ERROR_MEMORY : TC_ERROR_DEVICE, "cannot %s: %s (CUDA error %d)", action,
              text ? text : "unknown error", result);
}

}  // namespace tc
