// The operators on vectors of integers that take more than one of C++, and the generator of random bits.
#pragma once
#include "vector.h"

namespace tc::kernels {

// Integer operators that C++ leaves undefined, or lets trap, for some operands.
template <class T>
constexpr bool is_signed = T(-1) < T(0);
template <class V>
TC_INLINE V quotient(V a, V b) {
  for (int l = 0; l < W; ++l) a[l] = b[l] == 0 ? 0 : is_signed<lane<V>> && b[l] == lane<V>(-1) ? -a[l] : a[l] / b[l];
  return a;
}
template <class V>
TC_INLINE V remainder(V a, V b) {
  for (int l = 0; l < W; ++l) a[l] = b[l] == 0 || (is_signed<lane<V>> && b[l] == lane<V>(-1)) ? 0 : a[l] % b[l];
  return a;
}
template <class V>
TC_INLINE V power(V base, V exponent) {
  for (int l = 0; l < W; ++l) {
    uint64_t result = 1, factor = uint64_t(base[l]);
    if (exponent[l] < 0) result = base[l] == 1 ? 1 : base[l] == lane<V>(-1) ? (exponent[l] & 1 ? -1 : 1) : 0;
    for (lane<V> e = exponent[l]; e > 0; e >>= 1, factor *= factor) result *= e & 1 ? factor : 1;
    base[l] = lane<V>(result);
  }
  return base;
}
template <class V>
TC_INLINE V shift_left(V a, V n) {
  constexpr lane<V> last = 8 * sizeof(lane<V>) - 1;
  return (n < 0) | (n > last) ? V{} : a << (n & last);
}
template <class V>
TC_INLINE V shift_right(V a, V n) {
  constexpr lane<V> last = 8 * sizeof(lane<V>) - 1;
  return (n < 0) | (n > last) ? (is_signed<lane<V>> ? a >> last : V{}) : a >> (n & last);
}

// The full products of the low halves of one register's 64-bit lanes.
template <class V>
TC_INLINE V widening_product(V a, uint32_t factor) {
  typedef typename vector_of<int32_t, W>::type Words [[maybe_unused]];
#if TC_LANES == 16 && __has_builtin(__builtin_ia32_pmuludq512_mask)
  return (V)__builtin_ia32_pmuludq512_mask((Words)a, splat<Words>(factor), vector_of<long long, 8>::type{}, -1);
#elif TC_LANES == 8 && defined(__AVX2__) && __has_builtin(__builtin_ia32_pmuludq256)
  return (V)__builtin_ia32_pmuludq256((Words)a, splat<Words>(factor));
#else
  return (a & 0xffffffffu) * factor;
#endif
}
// Each 32-bit word lies in the low half of a lane. What gathers in the high halves never reaches a low one.
TC_INLINE vi64 philox(vi64 seed, vi64 stream, vi64 position) {
  auto rounds = [](auto k0, auto c2, auto c0) __attribute__((always_inline)) {
    auto k1 = k0 >> 32, c1 = c0 >> 32, c3 = c2 >> 32;
    TC_UNROLLED(round, 10) {
      const auto first = widening_product(c0, 0xd2511f53), second = widening_product(c2, 0xcd9e8d57);
      c0 = (second >> 32) ^ c1 ^ k0, c2 = (first >> 32) ^ c3 ^ k1, c1 = second, c3 = first;
      k0 += 0x9e3779b9, k1 += 0xbb67ae85;
    }
    return c1 << 32 | (c0 & 0xffffffffu);
  };
  return bits<vi64>(by_registers(rounds, bits<vu64>(seed), bits<vu64>(stream), bits<vu64>(position)));
}

}  // namespace tc::kernels
