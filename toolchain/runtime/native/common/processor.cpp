// Like the rest of the runtime, this file is compiled for the baseline instruction set.
#include "common/processor.h"

#include <string.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tc {
namespace {

struct Support {
  const char* missing;    // an instruction set that the kernels use and this processor lacks, or null
  const char* best_arch;  // the one to build for instead
};

Support find_support(const char* arch) {
  if (strcmp(program.info.device, "cpu") != 0 || strcmp(arch, "generic") == 0) return {};
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  __builtin_cpu_init();  // unlike CPUID alone, this also asks whether the system saves the wide registers
  const struct {
    const char *arch, *name;
    bool present;
  } features[] = {
      // Each architecture needs its own rows and all above them.
      {"avx2", "AVX2", __builtin_cpu_supports("avx2") != 0},
      {"avx2", "FMA", __builtin_cpu_supports("fma") != 0},
      {"avx2", "BMI2", __builtin_cpu_supports("bmi2") != 0},
      {"avx2", "F16C", (ecx & bit_F16C) != 0},
      {"avx512", "AVX-512", __builtin_cpu_supports("avx512f") != 0},
      {"avx512", "AVX-512 BW", __builtin_cpu_supports("avx512bw") != 0},
      {"avx512", "AVX-512 DQ", __builtin_cpu_supports("avx512dq") != 0},
      {"avx512", "AVX-512 VL", __builtin_cpu_supports("avx512vl") != 0},
  };
  const char *best = "generic", *current = "generic";
  for (const auto& feature : features) {
    if (strcmp(feature.arch, current) != 0) {
      if (strcmp(current, arch) == 0) return {};
      best = current;
      current = feature.arch;
    }
    if (!feature.present) return {feature.name, best};
  }
  return {strcmp(current, arch) == 0 ? nullptr : arch, current};
#else
  return {strcmp(arch, "neon") == 0 ? nullptr : arch, "native"};
#endif
}

// Taken once, as the library loads: in a virtual machine, CPUID costs many microseconds.
const Support kSupport = find_support(program.info.arch);

}  // namespace

bool check_processor(tc_error* error) {
  return !kSupport.missing || fail(error, TC_ERROR_DEVICE,
                                   "the model was built for %s, but this processor lacks %s: build it with --arch %s",
                                   program.info.arch, kSupport.missing, kSupport.best_arch);
}

}  // namespace tc
