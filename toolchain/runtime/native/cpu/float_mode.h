// A thread's floating-point mode: how it rounds, and whether it flushes subnormal numbers to zero.
#pragma once
#include <fenv.h>
#include <stdint.h>

namespace tc {

#if defined(__x86_64__)

// MXCSR, without the flags that record past exceptions.
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr() & ~0x3fu; }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }

#elif defined(__aarch64__)

inline uint64_t float_mode() {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

#else

// The C library can describe no more than the rounding of other processors.
inline uint64_t float_mode() { return static_cast<uint64_t>(fegetround()); }
inline void set_float_mode(uint64_t mode) { fesetround(static_cast<int>(mode)); }

#endif

}  // namespace tc
