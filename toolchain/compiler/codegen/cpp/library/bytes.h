// Sums of four products of bytes in each 32-bit lane, by each method that a processor may have.
// The first operand is unsigned on x86, and signed elsewhere. The second is signed.
#pragma once
#include "byte_instructions.h"

namespace tc::kernels {

#ifndef TC_X86_BYTES  // no method that calls these is chosen here
vi32 byte_pairs(vi32, vi32);
vi32 half_pairs(vi32, vi32);
#ifndef TC_ARM_BYTES
void add_dot(vi32&, vi32, vi32);
#endif
#endif

namespace {

enum class Bytes {
  kWidened,  // exact on any processor
  kShort,    // x86: products are added in 16 bits first, which is exact only if the caller knows that they fit
  kDot,      // exact, in one instruction
};

typedef vector_of<int16_t, 2 * W>::type Halves;
typedef vector_of<uint16_t, 2 * W>::type UnsignedHalves;

TC_INLINE vi32 add_halves(vi32 a, vi32 b) { return bits<vi32>(bits<Halves>(a) + bits<Halves>(b)); }

// The even and the odd bytes of a register, each widened to 16 bits.
struct Widened {
  Halves even, odd;
};
TC_INLINE Widened signed_bytes(vi32 x) {
  return {bits<Halves>(bits<UnsignedHalves>(x) << 8) >> 8, bits<Halves>(x) >> 8};
}

#ifdef TC_X86_BYTES
TC_INLINE Widened first_bytes(vi32 x) { return {bits<Halves>(x) & 255, bits<Halves>(bits<UnsignedHalves>(x) >> 8)}; }
TC_INLINE vi32 summed_products(Halves a, Halves b) { return half_pairs(bits<vi32>(a), bits<vi32>(b)); }
#else
TC_INLINE Widened first_bytes(vi32 x) { return signed_bytes(x); }
TC_INLINE vi32 summed_products(Halves a, Halves b) {
  const vi32 products = bits<vi32>(a * b);
  return (products >> 16) + (bits<vi32>(bits<vu32>(products) << 16) >> 16);
}
#endif

// Stops the compiler from putting an addition off, which would keep more values alive than there are registers.
TC_INLINE vi32 settled(vi32 sum) {
#if defined(__AVX2__) && !defined(__clang__)
  __asm__ volatile("" : "+v"(sum));
#endif
  return sum;
}

TC_INLINE void add_widened(vi32& sum, Widened a, Widened b) {
  sum = settled(sum + summed_products(a.even, b.even));
  sum = settled(sum + summed_products(a.odd, b.odd));
}

// Adds the products of one word. With short sums, `sum` is two 16-bit halves, which `scaled_sum` joins.
template <Bytes Method>
TC_INLINE void add_bytes(vi32& sum, vi32 a, vi32 b) {
  if constexpr (Method == Bytes::kDot) add_dot(sum, a, b);
  if constexpr (Method == Bytes::kWidened) add_widened(sum, first_bytes(a), signed_bytes(b));
  if constexpr (Method == Bytes::kShort) sum = settled(add_halves(sum, byte_pairs(a, b)));
}

// With short sums, `scale` holds its value in both halves.
template <Bytes Method>
TC_INLINE vi32 scaled_sum(vi32 sum, vi32 scale) {
  if constexpr (Method == Bytes::kShort) return half_pairs(sum, scale);
  return sum * scale;
}

// Where the rows of a tile have got to. Two pointers and a stride reach six rows with no more registers.
struct TileRows {
  const char *upper, *lower;
  int64_t stride;

  TileRows(const void* first, int64_t row_bytes)
      : upper((const char*)first), lower(upper + 3 * row_bytes), stride(row_bytes) {}
  __attribute__((always_inline)) void advance(int64_t bytes) { upper += bytes, lower += bytes; }

  // Returns, in every lane, the word that lies `offset` bytes further along a row.
  __attribute__((always_inline)) vi32 word(int row, int offset) {
    typedef int32_t Unaligned __attribute__((aligned(1), may_alias));
    __asm__ volatile("" : "+r"(stride));  // as in tile.h
    const Unaligned& place = *(const Unaligned*)((row < 3 ? upper : lower) + row % 3 * stride + offset);
#if defined(__AVX2__) && !defined(__clang__)
    vi32 spread;  // left alone, GCC would load some words early into other registers
    __asm__ volatile("vpbroadcastd %1, %0" : "=v"(spread) : "m"(place));
    return spread;
#else
    return splat<vi32>(place);
#endif
  }
};

// Calls `run` with the fastest method, as a constant. `Fallback` is that of a processor with no dot product.
template <Bytes Method>
struct Using {
  static constexpr Bytes method = Method;
};
template <Bytes Fallback, class Run>
TC_INLINE void with_best_method(const Run& run) {
#if defined(TC_X86_BYTES) || defined(TC_ARM_BYTES)
  if (has_dot()) return run(Using<Bytes::kDot>{});
#endif
#ifdef TC_X86_BYTES
  run(Using<Fallback>{});
#else
  run(Using<Bytes::kWidened>{});
#endif
}

}  // namespace
}  // namespace tc::kernels
