// Measures what one processor can do. An artifact carries this as probe.so, so that a profile needs no compiler.
//
// A function works through `count` windows of `length` nanoseconds, the first of which opens at `start` on the
// monotonic clock, and writes the FLOPs or bytes that it got done in each. Threads that are given the same windows
// measure the whole machine. It returns the instructions that it used, or null if the processor has none for the job.
#include <stdint.h>
#include <time.h>
#if defined(__x86_64__)
#include <cpuid.h>
#define IN_REGISTER "v"
#elif defined(__aarch64__)
#define IN_REGISTER "w"
#else
#define IN_REGISTER "m"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

struct Windows {
  int64_t start, length, count;
  double* done;
};

constexpr int kChains = 12;  // independent sums: enough to hide the latency, and few enough for sixteen registers
constexpr int kSteps = 2048;
constexpr int kStreams = 4;
constexpr int64_t kChunkBytes = 512 << 10;

// Work is a class whose call does a few microseconds' worth, and returns how much.
template <class Work>
INLINE void fill(const Windows& windows, Work work) {
  for (;;) {
    double amount = work();
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t elapsed = now.tv_sec * 1000000000ll + now.tv_nsec - windows.start;
    if (elapsed >= windows.length * windows.count) return;
    if (elapsed >= 0) windows.done[elapsed / windows.length] += amount;
  }
}

// A macro, since a template would be compiled for the baseline instruction set before it is inlined.
#define PROBES(name, bytes, target)                                                                               \
  template <class T>                                                                                              \
  target __attribute__((noinline)) double multiply_##name() {                                                     \
    typedef T Vector __attribute__((vector_size(bytes)));                                                         \
    Vector sums[kChains], a = Vector{} + T(0.75), b = Vector{} + T(0.3);                                          \
    asm volatile("" : "+" IN_REGISTER(a), "+" IN_REGISTER(b));                                                    \
    UNROLL for (int k = 0; k < kChains; ++k) sums[k] = a;                                                         \
    for (int step = 0; step < kSteps; ++step) {                                                                   \
      UNROLL for (int k = 0; k < kChains; ++k) {                                                                  \
        asm volatile("" : "+" IN_REGISTER(a));                                                                    \
        sums[k] += a * b;                                                                                         \
        asm volatile("" : "+" IN_REGISTER(sums[k]));                                                              \
      }                                                                                                           \
    }                                                                                                             \
    return 2.0 * kChains * kSteps * (bytes / sizeof(T));                                                          \
  }                                                                                                               \
  target __attribute__((noinline)) void stream_##name(char* data, int64_t length, int64_t apart, bool copy) {     \
    typedef float Vector __attribute__((vector_size(bytes)));                                                     \
    for (char* end = data + length; data < end; data += 128) {                                                    \
      UNROLL for (int k = 0; k < 128; k += bytes) {                                                               \
        Vector* at[kStreams];                                                                                     \
        UNROLL for (int s = 0; s < kStreams; ++s) at[s] = reinterpret_cast<Vector*>(data + s * apart + k);        \
        Vector first = *at[0], second = *at[1];                                                                   \
        if (copy)                                                                                                 \
          *at[2] = first, *at[3] = second;                                                                        \
        else                                                                                                      \
          asm volatile("" ::IN_REGISTER(first), IN_REGISTER(second), IN_REGISTER(+*at[2]), IN_REGISTER(+*at[3])); \
      }                                                                                                           \
    }                                                                                                             \
  }

struct Probes {
  const char* name;
  double (*floats)(), (*doubles)();
  void (*stream)(char*, int64_t, int64_t, bool);
};
#define LISTED(name, text) \
  Probes { text, multiply_##name<float>, multiply_##name<double>, stream_##name }

PROBES(baseline, 16, )
#if defined(__x86_64__)
PROBES(avx2, 32, __attribute__((target("avx2,fma"))))
PROBES(avx512, 64, __attribute__((target("avx512f"))))

__attribute__((target("avx512f"))) double multiply_bfloat16() {
  typedef float Vector __attribute__((vector_size(64)));
  Vector sums[kChains] = {}, pairs = Vector{} + 0.7529259f;  // both halves are ordinary numbers
  for (int step = 0; step < kSteps; ++step) {
    UNROLL for (int k = 0; k < kChains; ++k) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[k]) : "v"(pairs));
  }
  return 2.0 * kChains * kSteps * 32;
}
#endif

Probes widest() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return LISTED(avx512, "AVX-512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return LISTED(avx2, "AVX2");
#endif
  return LISTED(baseline, "128-bit vectors");
}

}  // namespace

// `bits` is 64, 32, or 16 for bfloat16.
EXPORT const char* tc_model_probe_compute(int64_t start, int64_t length, int64_t count, double* done, int64_t bits) {
  const Windows windows = {start, length, count, done};
  const Probes probes = widest();
  if (bits != 16) {
    fill(windows, bits == 64 ? probes.doubles : probes.floats);
    return probes.name;
  }
#if defined(__x86_64__)
  unsigned eax = 0, ebx, ecx, edx;
  if (__builtin_cpu_supports("avx512f") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 5)) {
    fill(windows, multiply_bfloat16);
    return "AVX-512 BF16";
  }
#endif
  return nullptr;
}

// Reads `bytes` at `data` over and over, or copies one half to the other. `data` is aligned to 64.
EXPORT const char* tc_model_probe_memory(int64_t start, int64_t length, int64_t count, double* done, char* data,
                                         int64_t bytes, int64_t copy) {
  const Probes probes = widest();
  const int64_t apart = (bytes / kStreams - 128) / 128 * 128;  // not a power of two, so that the streams share no sets
  if (apart <= 0) return nullptr;
  int64_t at = 0;
  fill({start, length, count, done}, [&] {
    int64_t moved = 0;
    while (moved < kChunkBytes) {
      int64_t part = apart - at < kChunkBytes / kStreams ? apart - at : kChunkBytes / kStreams;
      probes.stream(data + at, part, apart, copy);
      at = at + part < apart ? at + part : 0;
      moved += part * kStreams;
    }
    return static_cast<double>(moved);
  });
  return probes.name;
}
