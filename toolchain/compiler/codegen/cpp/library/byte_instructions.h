// The instructions that multiply integers and add neighbouring products, on whole registers.
#ifndef TC_BYTE_INSTRUCTIONS_H  // a test defines this, and emulates the instructions that its processor lacks
#define TC_BYTE_INSTRUCTIONS_H
#include "vector.h"

#if defined(__x86_64__) && TC_LANES >= 8
#define TC_X86_BYTES
#elif defined(__aarch64__) && TC_PANEL > 8
#define TC_ARM_BYTES
extern "C" unsigned long getauxval(unsigned long) noexcept;
#endif

namespace tc::kernels {

#ifdef TC_X86_BYTES
// Each 16-bit lane is the sum of two products of an unsigned byte of `a` and a signed one of `b`. It saturates.
TC_INLINE vi32 byte_pairs(vi32 a, vi32 b) {
  vi32 pairs;
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
  return pairs;
}

// Each 32-bit lane is the sum of two products of signed 16-bit halves.
TC_INLINE vi32 half_pairs(vi32 a, vi32 b) {
  vi32 pairs;
  __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "vm"(b));
  return pairs;
}

// VNNI: adds four products of an unsigned byte of `a` and a signed one of `b` to each lane. Nothing saturates.
TC_INLINE void add_dot(vi32& sum, vi32 a, vi32 b) {
#if TC_LANES == 16
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
}

TC_INLINE bool has_dot() {
  static const bool found = [] {
    unsigned leaf = 7, subleaf = TC_LANES == 16 ? 0 : 1, b, d;
    __asm__("cpuid" : "+a"(leaf), "=b"(b), "+c"(subleaf), "=d"(d));
    return TC_LANES == 16 ? subleaf >> 11 & 1 : leaf >> 4 & 1;  // AVX512-VNNI, or AVX-VNNI
  }();
  return found;
}
#elif defined(TC_ARM_BYTES)
// Adds four products of signed bytes to each lane.
TC_INLINE void add_dot(vi32& sum, vi32 a, vi32 b) {
  __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
}

TC_INLINE bool has_dot() {
  constexpr unsigned long HARDWARE_CAPABILITIES = 16, DOT_PRODUCT = 1 << 20;
  static const bool found = getauxval(HARDWARE_CAPABILITIES) & DOT_PRODUCT;
  return found;
}
#endif

}  // namespace tc::kernels
#endif
