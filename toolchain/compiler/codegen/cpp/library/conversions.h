// Conversions of vectors: narrow integers to int32, and floats of 8 or 16 bits to and from float32.
#pragma once
#include "vector.h"

namespace tc::kernels {

// GCC would convert these in halves, or lane by lane.
TC_INLINE vi32 widen(vi8 x) {
#if TC_LANES == 16 && __has_builtin(__builtin_ia32_pmovsxbd512_mask)
  return __builtin_ia32_pmovsxbd512_mask(bits<vec<char>>(x), vi32{}, -1);
#elif TC_LANES == 8 && __has_builtin(__builtin_ia32_pmovsxbd256)
  return __builtin_ia32_pmovsxbd256(bits<vector_of<char, 16>::type>(vector_of<int64_t, 2>::type{bits<int64_t>(x)}));
#else
  return convert<vi32>(x);
#endif
}
TC_INLINE vi32 widen(vu8 x) {
#if TC_LANES == 16 && __has_builtin(__builtin_ia32_pmovzxbd512_mask)
  return __builtin_ia32_pmovzxbd512_mask(bits<vec<char>>(x), vi32{}, -1);
#elif TC_LANES == 8 && __has_builtin(__builtin_ia32_pmovzxbd256)
  return __builtin_ia32_pmovzxbd256(bits<vector_of<char, 16>::type>(vector_of<int64_t, 2>::type{bits<int64_t>(x)}));
#else
  return convert<vi32>(x);
#endif
}
TC_INLINE vu8 low_bytes(vi32 x) {
#if TC_LANES == 8 && __has_builtin(__builtin_ia32_pshufb256)
  typedef vector_of<char, 32>::type Bytes;
  const vi32 halves = bits<vi32>(__builtin_ia32_pshufb256(bits<Bytes>(x), bits<Bytes>(splat<vi32>(0x0c080400))));
  const auto both = __builtin_ia32_punpckldq128(__builtin_ia32_vextractf128_si256(halves, 0),
                                                __builtin_ia32_vextractf128_si256(halves, 1));
  return bits<vu8>(bits<vector_of<int64_t, 2>::type>(both)[0]);
#else
  return convert<vu8>(x);
#endif
}
TC_INLINE vu32 widen(vu16 x) {
#if TC_LANES == 16 && __has_builtin(__builtin_ia32_pmovzxwd512_mask)
  return bits<vu32>(__builtin_ia32_pmovzxwd512_mask(bits<vi16>(x), vi32{}, -1));
#elif TC_LANES == 8 && __has_builtin(__builtin_ia32_pmovzxwd256)
  return bits<vu32>(__builtin_ia32_pmovzxwd256(bits<vi16>(x)));
#else
  return convert<vu32>(x);
#endif
}

TC_INLINE vf32 from_bfloat16(vbf16 h) { return bits<vf32>(widen(h) << 16); }
TC_INLINE vbf16 to_bfloat16(vf32 x) {
  vu32 u = bits<vu32>(x);
  vu32 rounded = (u + 0x7fffu + ((u >> 16) & 1u)) >> 16;
  return convert<vu16>(x != x ? splat<vu32>(0x7fc0) : rounded);
}
TC_INLINE vf32 from_float16(vf16 h) {
#if TC_LANES == 16 && __has_builtin(__builtin_ia32_vcvtph2ps512_mask)
  return __builtin_ia32_vcvtph2ps512_mask(bits<vi16>(h), vf32{}, -1, 4);
#elif TC_LANES == 8 && defined(__F16C__) && __has_builtin(__builtin_ia32_vcvtph2ps256)
  return __builtin_ia32_vcvtph2ps256(bits<vi16>(h));
#else
  vu32 wide = convert<vu32>(h), magnitude = wide & 0x7fffu;
  vu32 normal = (magnitude << 13) + (magnitude >= 0x7c00u ? splat<vu32>(224u << 23) : splat<vu32>(112u << 23));
  vu32 subnormal = bits<vu32>(convert<vf32>(bits<vi32>(magnitude)) * 0x1p-24f);
  return bits<vf32>((magnitude < 0x400u ? subnormal : normal) | ((wide & 0x8000u) << 16));
#endif
}
TC_INLINE vf16 to_float16(vf32 x) {
  vu32 u = bits<vu32>(x), magnitude = u & 0x7fffffffu;
  vu32 normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  vu32 subnormal = bits<vu32>(bits<vf32>(magnitude) + 0.5f) - 0x3f000000u;  // the addition rounds to steps of 2^-24
  vu32 beyond = magnitude > 0x7f800000u ? splat<vu32>(0x7e00) : splat<vu32>(0x7c00);
  vu32 result = magnitude >= (143u << 23) ? beyond : magnitude < (113u << 23) ? subnormal : normal;
  return convert<vu16>(result | ((u >> 16) & 0x8000u));
}

// A float8 is read as the float16 with the same fields. The exponent's bias is the same in e5m2, and 8 less in e4m3.
TC_INLINE vf32 from_float8_e5m2(vf8e5m2 b) { return from_float16(convert<vu16>(b) << 8); }
TC_INLINE vf32 from_float8_e4m3fn(vf8e4m3 b) {
  const vu16 half = bits<vu16>(convert<vi16>(bits<vi8>(b)) << 7) & 0xbfff;
  const vu16 is_nan = ((half & 0x3f80) + 0x80) & 0x4000;  // a carry out of seven ones completes a NaN's exponent
  return from_float16(half | is_nan) * 256.0f;
}
// Rounds to nearest even. A magnitude that would get a code above `highest` gets that one.
template <unsigned fraction_bits, unsigned bias, unsigned highest>
TC_INLINE vu8 to_float8(vf32 x) {
  constexpr unsigned dropped = 23 - fraction_bits, rebias = (127 - bias) << 23;
  const vu32 u = bits<vu32>(x), magnitude = u & 0x7fffffffu;
  const vu32 normal = (magnitude - rebias + ((1u << (dropped - 1)) - 1) + ((magnitude >> dropped) & 1u)) >> dropped;
  const vu32 shifter = splat<vu32>(rebias + ((dropped + 1) << 23));  // its last place is worth the least subnormal
  const vu32 subnormal = bits<vu32>(bits<vf32>(magnitude) + bits<vf32>(shifter)) - shifter;
  vu32 code = magnitude < rebias + (1u << 23) ? subnormal : normal;
  code = code > highest ? splat<vu32>(highest) : code;
  return convert<vu8>((magnitude > 0x7f800000u ? splat<vu32>(0x7f) : code) | ((u >> 24) & 0x80u));
}
TC_INLINE vf8e4m3 to_float8_e4m3fn(vf32 x) { return to_float8<3, 7, 0x7e>(x); }
TC_INLINE vf8e5m2 to_float8_e5m2(vf32 x) { return to_float8<2, 15, 0x7c>(x); }

}  // namespace tc::kernels
