// The float32 functions that most models spend time in: polynomials, fitted for least maximum relative error and good
// to a few units in the last place. elementary.h has the others, and float64.
// TC_FAST_MATH picks shorter polynomials for exp, erf and tanh; docs/tuning.md gives their errors.
#pragma once
#include "conversions.h"
#include "integers.h"

namespace tc::kernels {

#ifdef TC_FAST_MATH
constexpr bool PRECISE_MATH = false;
#else
constexpr bool PRECISE_MATH = true;
#endif

TC_INLINE vf32 fma(vf32 a, vf32 b, vf32 c) {
#if __has_builtin(__builtin_elementwise_fma) && (defined(__FMA__) || defined(__aarch64__))
  return __builtin_elementwise_fma(a, b, c);
#elif TC_LANES == 16 && defined(__AVX512F__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif TC_LANES == 8 && defined(__FMA__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif TC_LANES == 4 && __has_builtin(__builtin_aarch64_fmav4sf)
  return __builtin_aarch64_fmav4sf(a, b, c);
#else
  return a * b + c;
#endif
}

TC_INLINE vf32 clamped(vf32 x, float low, float high) {
  return not_above(not_below(x, splat<vf32>(low)), splat<vf32>(high));
}

// Coefficients from the constant term up.
TC_INLINE vf32 polynomial(vf32, float c) { return splat<vf32>(c); }
template <class... Rest>
TC_INLINE vf32 polynomial(vf32 x, float c, Rest... rest) {
  return fma(polynomial(x, rest...), x, splat<vf32>(c));
}

TC_INLINE vf32 sqrt(vf32 x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#elif TC_LANES == 16 && __has_builtin(__builtin_ia32_sqrtps512_mask)
  return __builtin_ia32_sqrtps512_mask(x, x, -1, 4);
#elif TC_LANES == 8 && __has_builtin(__builtin_ia32_sqrtps256)
  return __builtin_ia32_sqrtps256(x);
#else
  TC_EACH_LANE x[l] = __builtin_sqrtf(x[l]);
  return x;
#endif
}
TC_INLINE vf32 rsqrt(vf32 x) { return 1 / sqrt(x); }

// Adding the first number too large to have a fraction rounds half to even.
template <class V>
TC_INLINE V round(V x) {
  constexpr lane<V> whole = sizeof(lane<V>) == 4 ? 0x1p23 : 0x1p52;
  V size = magnitude(x);
  if constexpr (is_wide<V>)
    return by_registers(TC_LAMBDA(round(part), auto part), x);
  else
    return size < whole ? with_sign_of((size + whole) - whole, x) : x;
}
template <class V>
TC_INLINE V floor(V x) {
  V nearest = round(x);
  return by_registers(TC_LAMBDA(a > b ? a - 1 : a, auto a, auto b), nearest, x);
}
template <class V>
TC_INLINE V ceil(V x) {
  return -floor(-x);
}
template <class V>
TC_INLINE V trunc(V x) {
  return with_sign_of(floor(magnitude(x)), x);
}

// Adding this rounds a number under 2^22 to a whole one, and leaves that in the low bits.
constexpr float SHIFTER = 0x1.8p23f;
constexpr float LOG2_E = 1.44269504f;

#ifdef TC_FAST_MATH
TC_INLINE vf32 exp(vf32 x) {
  vf32 power = clamped(x * LOG2_E, -127, 128);  // these two exponents are those of zero and infinity
  vf32 shifted = power + (SHIFTER + 127), fraction = power - (shifted - (SHIFTER + 127));
  vf32 mantissa = polynomial(fraction, 1.0f, 0.693124187f, 0.240240986f, 0.0559064813f, 0.00958287326f);
  return mantissa * bits<vf32>(bits<vi32>(shifted) << 23);
}
TC_INLINE vf32 sigmoid(vf32 x) { return 1 / (1 + exp(-x)); }
#else
TC_INLINE vf32 exp(vf32 x) {
  x = clamped(x, -104, 89);
  vf32 shifted = fma(x, splat<vf32>(LOG2_E), splat<vf32>(SHIFTER)), whole = shifted - SHIFTER;
  vf32 r = fma(whole, splat<vf32>(-0x1.7f7d1cp-20f), fma(whole, splat<vf32>(-0x1.62e4p-1f), x));
  vf32 mantissa = polynomial(r, 1.0f, 1.0f, 0.5f, 0.166665182f, 0.041666206f, 0.00836888794f, 0.00139504881f);
  vi32 n = bits<vi32>(shifted) - bits<int32_t>(SHIFTER),
       half = n >> 1;  // two factors reach the subnormals and infinity
  return mantissa * bits<vf32>((half + 127) << 23) * bits<vf32>((n - half + 127) << 23);
}
// exp(-x) may be anything tiny beside the 1, so one factor scales it: 2^(n - 1), for a mantissa that is doubled.
TC_INLINE vf32 sigmoid(vf32 x) {
  x = clamped(x, -89, 30);
  vf32 shifted = fma(x, splat<vf32>(-LOG2_E), splat<vf32>(SHIFTER + 126)), whole = shifted - (SHIFTER + 126);
  vf32 r = fma(whole, splat<vf32>(0x1.7f7d1cp-20f), fma(whole, splat<vf32>(0x1.62e4p-1f), x));
  vf32 twice = polynomial(r, 2.0f, -2.0f, 1.0f, -0.333330364f, 0.083332412f, -0.0167377759f, 0.00279009762f);
  return 1 / fma(twice, bits<vf32>(bits<vi32>(shifted) << 23), splat<vf32>(1));
}
#endif

TC_INLINE vf32 exp2_near_zero(vf32 x) {
  return polynomial(x, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f);
}

// exp for x <= 0, as attention needs it: the error stays under an ulp of exp(0). What would be subnormal, and slow in
// the product that follows, is zero.
TC_INLINE vf32 exp_of_nonpositive(vf32 x) {
  vf32 power = x * LOG2_E;
#if TC_LANES == 16 && defined(__AVX512DQ__) && !defined(__clang__)
  vf32 fraction = __builtin_ia32_reduceps512_mask(power, 8, vf32{}, -1), mantissa = exp2_near_zero(fraction);
  auto kept = __builtin_ia32_cmpps512_mask(x, splat<vf32>(-80.0f), 21 /* not less */, -1, 4);
  return __builtin_ia32_scalefps512_mask(mantissa, power - fraction, vf32{}, kept, 4);
#else
  vf32 shifted = power + (SHIFTER + 127), mantissa = exp2_near_zero(power - (shifted - (SHIFTER + 127)));
  return bits<vf32>(bits<vi32>(mantissa * bits<vf32>(bits<vi32>(shifted) << 23)) & ~(x < -80.0f));
#endif
}

TC_INLINE vf32 log(vf32 x) {
  vbool subnormal = x < 0x1p-126f;
  vi32 offset = bits<vi32>(subnormal ? x * 0x1p24f : x) - 0x3f3504f3;  // splits at the square root of one half
  vf32 n = convert<vf32>((offset >> 23) - (subnormal & 24));
  vf32 m = bits<vf32>((offset & 0x7fffff) + 0x3f3504f3) - 1.0f;
  vf32 series = polynomial(m, -0.5f, 0.333333164f, -0.250008106f, 0.200022861f, -0.166245535f, 0.141811922f,
                           -0.131287545f, 0.128816485f, -0.0785961524f);
  vf32 result = fma(n, splat<vf32>(0x1.62e4p-1f), m + fma(m * m, series, n * 0x1.7f7d1cp-20f));
  vf32 special = x == 0 ? splat<vf32>(-__builtin_inff()) : x < 0 ? splat<vf32>(__builtin_nanf("")) : x;
  return (x > 0) & (x < __builtin_inff()) ? result : special;
}

#ifdef TC_FAST_MATH
// An odd function that is `ratio * x` up to `edge`, and 1 in size from there on.
TC_INLINE vf32 saturating(vf32 x, vf32 ratio, float edge) {
  vf32 size = magnitude(x), result = size * ratio;
  return with_sign_of((size > edge) | (result > 1.0f) ? splat<vf32>(1.0f) : result, x);
}
TC_INLINE vf32 erf(vf32 x) {
  vf32 s = x * x, above = polynomial(s, 1.1283322f, 0.179963884f, 0.0296060915f);
  return saturating(x, above / polynomial(s, 1.0f, 0.492149971f, 0.0920324369f, 0.00350814564f), 2.9f);
}
TC_INLINE vf32 tanh(vf32 x) {
  vf32 s = x * x, above = polynomial(s, 0.999990926f, 0.114450564f, 0.00149007217f);
  return saturating(x, above / polynomial(s, 1.0f, 0.447723309f, 0.0174671477f, 5.47188786e-05f), 6.2f);
}
#else
// These two quotients have passed 1, by more than any rounding, where their arguments are clamped.
TC_INLINE vf32 erf(vf32 x) {
  x = clamped(x, -4.2f, 4.2f);
  vf32 s = x * x;
  vf32 above = polynomial(s, 1.12837911f, 0.190783471f, 0.0527902395f, 0.00377959409f, 0.00028480831f, 2.04197408e-06f);
  vf32 below = polynomial(s, 1.0f, 0.502410173f, 0.114257373f, 0.0149974069f, 0.00116520911f, 3.80040947e-05f);
  return clamped(x * above / below, -1, 1);
}
TC_INLINE vf32 tanh(vf32 x) {
  x = clamped(x, -10, 10);
  vf32 s = x * x;
  vf32 above = polynomial(s, 1.0f, 0.133797199f, 0.00349403685f, 2.05835167e-05f, 1.33191165e-08f);
  vf32 below = polynomial(s, 1.0f, 0.467130363f, 0.0258710813f, 0.000328309659f, 7.76203876e-07f);
  return clamped(x * above / below, -1, 1);
}
#endif

}  // namespace tc::kernels
