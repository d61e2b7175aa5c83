// The elementary functions on one register of float32 or float64 lanes. They need a fused multiply-add.
// Each reduces its argument and sums a series, to within a few units in the last place. The lanes that the reduction
// does not cover, such as the sine of a huge angle, call the C library.
#pragma once
#include "vector_math.h"

namespace tc::kernels::series {

typedef vector_of<double, W / 2>::type Doubles;
#define TC_SERIES    \
  template <class V> \
  TC_INLINE V

// A constant, or a number of terms, for float32 or for float64.
template <class V, class T>
constexpr T by_type(T single, T wide) {
  return sizeof(lane<V>) == 4 ? single : wide;
}
template <class V>
constexpr lane<V> number(double single, double wide) {
  return lane<V>(by_type<V>(single, wide));
}
template <class V>
using Bits = decltype(V{} < V{});
template <class V>
constexpr int MANTISSA = by_type<V>(23, 52);
template <class V>
constexpr int BIAS = by_type<V>(127, 1023);
template <class V>
constexpr lane<V> ROUNDER = number<V>(0x1.8p23, 0x1.8p52);  // adding it leaves a whole number in the low bits
template <class V>
constexpr lane<V> ROOMY = number<V>(0x1p50, 0x1p480);  // up to this size, squares neither overflow nor lose bits
template <class V>
constexpr lane<V> LARGEST_EXPONENT = number<V>(88, 709);  // whose exponential is finite
template <class V>
constexpr lane<V> LN2 = 0.69314718055994530942;
template <class V>
constexpr lane<V> LN2_REST = number<V>(-0x1.05c61p-29, 0x1.abc9e3b39803fp-56);
template <class V>
constexpr lane<V> HALF_PI = 1.57079632679489661923;
template <class V>
constexpr lane<V> HALF_PI_REST = number<V>(-0x1.777a5cp-25, 0x1.1a62633145c07p-54);
template <class V>
constexpr lane<V> INFINITE = __builtin_inf();

TC_SERIES all(double x) { return splat<V>(lane<V>(x)); }
TC_SERIES at_most(V x, double limit) { return x > lane<V>(limit) ? all<V>(limit) : x; }
TC_SERIES at_least(V x, double limit) { return x < lane<V>(limit) ? all<V>(limit) : x; }

using kernels::fma;
using kernels::sqrt;
TC_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) {
#if __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif TC_LANES == 16
  return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#elif TC_LANES == 8
  return __builtin_ia32_vfmaddpd256(a, b, c);
#else
  return Doubles{__builtin_fma(a[0], b[0], c[0]), __builtin_fma(a[1], b[1], c[1])};
#endif
}
TC_INLINE Doubles sqrt(Doubles x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#elif TC_LANES == 16
  return __builtin_ia32_sqrtpd512_mask(x, x, -1, 4);
#elif TC_LANES == 8
  return __builtin_ia32_sqrtpd256(x);
#else
  return Doubles{__builtin_sqrt(x[0]), __builtin_sqrt(x[1])};
#endif
}

// It is inlined, and not cold, because only the code inside a kernel's functions leads back to a statement.
template <class V, class F>
TC_INLINE V by_library(V result, Bits<V> covered, F function, V x, V y) {
  _Pragma("GCC unroll 1") for (unsigned l = 0; l < sizeof(V) / sizeof(lane<V>); ++l) {
    if (!covered[l]) result[l] = function(x[l], y[l]);
  }
  return result;
}
// `result`, but `function` of the operands in the lanes that are not `covered`.
template <class V, class F>
TC_INLINE V patched(V result, Bits<V> covered, F function, V x, V y = V{}) {
  const bool is_needed = __builtin_expect_with_probability(any_lane(~bits<vbool>(covered)), true, 0.001);
  return is_needed ? by_library(result, covered, function, x, y) : result;
}
#define TC_LIBRARY(call) \
  [](double x, [[maybe_unused]] double y) __attribute__((always_inline)) { return __builtin_##call; }

// The sum of coefficient(k) * x^k, for k from First up to Count.
template <double (*coefficient)(int), int Count, int First = 0, class V>
TC_INLINE V sum(V x) {
  constexpr double own = coefficient(First);
  if constexpr (First + 1 == Count)
    return all<V>(own);
  else
    return fma(sum<coefficient, Count, First + 1>(x), x, all<V>(own));
}
constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
constexpr double alternating(int k) { return k % 2 ? -1 : 1; }
constexpr double exp_term(int k) { return 1 / factorial(k); }
constexpr double atanh_term(int k) { return 1.0 / (2 * k + 1); }
constexpr double atan_term(int k) { return alternating(k) * atanh_term(k); }
constexpr double sin_term(int k) { return alternating(k) / factorial(2 * k + 1); }
constexpr double cos_term(int k) { return alternating(k) / factorial(2 * k); }
constexpr double erf_term(int k) { return 1.1283791670955125739 * atan_term(k) / factorial(k); }

// x * 2^n, where n is in the low bits of `rounded`. Two factors reach the subnormals and infinity.
TC_SERIES scaled(V x, V rounded) {
  const V half = fma(rounded - ROUNDER<V>, all<V>(0.5), all<V>(ROUNDER<V>)), other = rounded - (half - ROUNDER<V>);
  auto power = TC_LAMBDA(bits<V>((bits<Bits<V>>(n) + BIAS<V>) << MANTISSA<V>), V n);
  return x * power(half) * power(other);
}

// exp(x + rest) = 2^n * (1 + fraction).
template <class V, int Terms = by_type<V>(9, 14)>
struct Exponential {
  V rounded, fraction;
  __attribute__((always_inline)) Exponential(V x, V rest = V{}) {
    x = at_least(at_most(x, LARGEST_EXPONENT<V> + 2), by_type<V>(-105, -747));
    rounded = fma(x, all<V>(1.4426950408889634074), all<V>(ROUNDER<V>));
    const V n = ROUNDER<V> - rounded, r = fma(n, all<V>(LN2<V>), x) + fma(n, all<V>(LN2_REST<V>), rest);
    fraction = fma(r * r, sum<exp_term, Terms, 2>(r), r);
  }
  __attribute__((always_inline)) V value() const { return scaled(1 + fraction, rounded); }
};

TC_SERIES exp(V x) { return Exponential<V>(x).value(); }
TC_SERIES exp2(V x) {
  x = at_least(at_most(x, BIAS<V> + 2), -BIAS<V> - MANTISSA<V> - 2);
  const V rounded = x + ROUNDER<V>, r = (x - (rounded - ROUNDER<V>)) * LN2<V>;
  return scaled(sum<exp_term, by_type<V>(8, 14)>(r), rounded);
}
TC_SERIES expm1(V x) {
  const Exponential<V> e(at_least(x, -45));
  const V half_power =
      bits<V>((bits<Bits<V>>(at_most(e.rounded, ROUNDER<V> + BIAS<V> + 2)) + (BIAS<V> - 1)) << MANTISSA<V>);
  const V large = 2 * fma(half_power, e.fraction, half_power - lane<V>(0.5));
  return x > LARGEST_EXPONENT<V> + 1 ? all<V>(INFINITE<V>)
         : e.rounded == ROUNDER<V>   ? with_sign_of(e.fraction, x)
                                     : large;
}
TC_SERIES sinh(V x) {
  const V e = expm1(magnitude(x));
  return patched(with_sign_of(e + e / (e + 1), x) * lane<V>(0.5), magnitude(x) < LARGEST_EXPONENT<V>,
                 TC_LIBRARY(sinh(x)), x);
}
TC_SERIES cosh(V x) {
  const V e = exp(magnitude(x));
  return patched((e + 1 / e) * lane<V>(0.5), magnitude(x) < LARGEST_EXPONENT<V>, TC_LIBRARY(cosh(x)), x);
}
TC_SERIES tanh(V x) {
  const V e = expm1(2 * at_most(magnitude(x), 20));
  return with_sign_of(e / (e + 2), x);
}

// x = 2^exponent * (1 + fraction), with 1 + fraction between the square roots of a half and of two.
template <class V>
struct Logarithm {
  V exponent, fraction;
  __attribute__((always_inline)) Logarithm(V x) {
    const auto tiny = x < number<V>(0x1p-126, 0x1p-1022);
    const Bits<V> root = bits<Bits<V>>(all<V>(0.70710678118654752440)), mantissa = bits<Bits<V>>(all<V>(INFINITE<V>));
    const Bits<V> offset = bits<Bits<V>>(tiny ? x * lane<V>(0x1p60) : x) - root;
    exponent = bits<V>((offset >> MANTISSA<V>)-(tiny & 60) + bits<Bits<V>>(all<V>(ROUNDER<V>))) - ROUNDER<V>;
    fraction = magnitude(bits<V>((offset & ~mantissa & ~bits<Bits<V>>(-V{})) + root)) - 1;
  }
  // log(1 + f) = 2 atanh(f / (2 + f)).
  template <int Terms = by_type<V>(5, 11)>
  __attribute__((always_inline)) V of_mantissa() const {
    const V s = fraction / (2 + fraction), square = s * s;
    return fma(s, fma(square + square, sum<atanh_term, Terms, 1>(square), -fraction), fraction);
  }
};
TC_SERIES where_positive(V x, V logarithm) {
  const V special = x == 0 ? all<V>(-INFINITE<V>) : x < 0 ? all<V>(__builtin_nan("")) : x;
  return (x > 0) & (x < INFINITE<V>) ? logarithm : special;
}
TC_SERIES log(V x, V rest = V{}) {
  const Logarithm<V> l(x);
  return where_positive(x,
                        fma(l.exponent, all<V>(LN2<V>), l.of_mantissa() + fma(l.exponent, all<V>(LN2_REST<V>), rest)));
}
TC_SERIES log2(V x) {
  const Logarithm<V> l(x);
  return where_positive(x, fma(l.of_mantissa(), all<V>(1.4426950408889634074), l.exponent));
}
TC_SERIES log1p(V x) {
  const V whole = 1 + x;
  return whole == 1 ? x : log(whole, (x - (whole - 1)) / whole);
}
TC_SERIES asinh(V x) {
  const V a = magnitude(x), result = log1p(a + a * a / (1 + sqrt(fma(a, a, all<V>(1)))));
  return patched(with_sign_of(result, x), a < ROOMY<V>, TC_LIBRARY(asinh(x)), x);
}
TC_SERIES acosh(V x) {
  const V t = x - 1;
  return patched(log1p(t + sqrt(fma(t, t, t + t))), (x >= 1) & (x < ROOMY<V>), TC_LIBRARY(acosh(x)), x);
}
TC_SERIES atanh(V x) {
  const V a = magnitude(x), result = log1p((a + a) / (1 - a)) * lane<V>(0.5);
  return patched(a < lane<V>(0x1p-30) ? x : with_sign_of(result, x), a < 1, TC_LIBRARY(atanh(x)), x);
}

// A number with twice the precision of a lane, as an unevaluated sum.
template <class V>
struct Precise {
  V high, low;
  __attribute__((always_inline)) Precise operator+(const Precise& b) const {  // `b` is the smaller, or this is zero
    const V total = high + b.high;
    return {total, (high - total) + b.high + low + b.low};
  }
  __attribute__((always_inline)) Precise operator*(const Precise& b) const {
    const V product = high * b.high;
    return {product, fma(high, b.low, fma(low, b.high, fma(high, b.high, -product)))};
  }
};
template <class V>
TC_INLINE Precise<V> precise_log(V x) {
  typedef Precise<V> P;
  const Logarithm<V> l(x);
  const P divisor = P{all<V>(2), V{}} + P{l.fraction, V{}};
  const V reciprocal = 1 / divisor.high, quotient = l.fraction * reciprocal;
  const P s{quotient, fma(-quotient, divisor.low, fma(-quotient, divisor.high, l.fraction)) * reciprocal},
      square = s * s;
  const P third{all<V>(1.0 / 3), all<V>(by_type<V>(-0x1.555556p-27, 0x1.5555555555555p-56))};
  const P half = s + s * square * (third + P{square.high * sum<atanh_term, by_type<V>(6, 13), 2>(square.high), V{}});
  return P{l.exponent, V{}} * P{all<V>(LN2<V>), all<V>(LN2_REST<V>)} + P{2 * half.high, 2 * half.low};
}
// The powers of ten give whole numbers.
TC_SERIES log10(V x) {
  const Precise<V> inverse{all<V>(0.43429448190325182765), all<V>(by_type<V>(-0x1.5b235ep-27, 0x1.95355baaafad3p-57))};
  const Precise<V> result = precise_log(x) * inverse;
  return where_positive(x, result.high + result.low);
}
// A negative base takes only whole powers, and gives its sign to the odd ones.
TC_SERIES pow(V x, V y) {
  const V size = magnitude(x), half = y * lane<V>(0.5);
  const Precise<V> power = precise_log(size) * Precise<V>{y, V{}};
  V result = Exponential<V>(power.high, magnitude(power.high) < 800 ? power.low : V{}).value();
  result = x > 0 ? result : round(y) != y ? all<V>(__builtin_nan("")) : round(half) != half ? -result : result;
  const auto of_zero = (bits<Bits<V>>(x) == 0) & (y > 0);
  const auto usual = (size > 0) & (size < INFINITE<V>)&(magnitude(y) < ROOMY<V>);
  return patched(of_zero ? V{} : result, usual | of_zero, TC_LIBRARY(pow(x, y)), x, y);
}
// The bits of floats of one sign count up with their size.
TC_SERIES nextafter(V x, V y) {
  const V least = bits<V>(Bits<V>{} + 1), moved = bits<V>(bits<Bits<V>>(x) + ((x < y) ^ (x > 0)) * 2 + 1);
  return (x != x) | (y != y) ? x + y : x == y ? y : x == 0 ? with_sign_of(least, y) : moved;
}

// The sine and cosine of what is left of an angle after whole quarter turns, whose number is in `quarters`.
template <class V>
struct Angle {
  V sine, cosine;
  Bits<V> quarters, covered;
  __attribute__((always_inline)) Angle(V x) {
    const V rounded = fma(x, all<V>(0.63661977236758134308), all<V>(ROUNDER<V>)), n = ROUNDER<V> - rounded;
    const V last = all<V>(by_type<V>(-0x1.ee59dap-50, -0x1.f1976b7ed8fbcp-110));
    const V r = fma(n, last, fma(n, all<V>(HALF_PI_REST<V>), fma(n, all<V>(HALF_PI<V>), x))), square = r * r;
    sine = x == 0 ? x : fma(r * square, sum<sin_term, by_type<V>(5, 9), 1>(square), r);
    cosine = sum<cos_term, by_type<V>(6, 10)>(square);
    quarters = bits<Bits<V>>(rounded);
    covered = magnitude(x) < number<V>(0x1p19, 0x1p40);
  }
  __attribute__((always_inline)) V sine_after(int more_quarters) const {
    const Bits<V> n = quarters + more_quarters;
    return bits<V>(bits<Bits<V>>((n & 1) != 0 ? cosine : sine) ^ (n & 2) << (8 * sizeof(lane<V>) - 2));
  }
};
TC_SERIES sin(V x) {
  const Angle<V> angle(x);
  return patched(angle.sine_after(0), angle.covered, TC_LIBRARY(sin(x)), x);
}
TC_SERIES cos(V x) {
  const Angle<V> angle(x);
  return patched(angle.sine_after(1), angle.covered, TC_LIBRARY(cos(x)), x);
}
TC_SERIES tan(V x) {
  const Angle<V> angle(x);
  return patched(angle.sine_after(0) / angle.sine_after(1), angle.covered, TC_LIBRARY(tan(x)), x);
}

// The angle of a point that is not the origin, and whose coordinates have a finite sum.
TC_SERIES angle_of(V y, V x) {
  const V a = magnitude(x), b = magnitude(y), least = b > a ? a : b, most = b > a ? b : a;
  const auto past_an_eighth = least > most * lane<V>(0.41421356237309505);
  const V t = (past_an_eighth ? least - most : least) / (past_an_eighth ? least + most : most), square = t * t;
  V rest = fma(t * square, sum<atan_term, by_type<V>(9, 21), 1>(square), t);
  V quarters = past_an_eighth ? all<V>(0.5) : V{};
  quarters = b > a ? 1 - quarters : quarters;
  quarters = x < 0 ? 2 - quarters : quarters;
  rest = (b > a) ^ (x < 0) ? -rest : rest;
  return with_sign_of(fma(quarters, all<V>(HALF_PI<V>), fma(quarters, all<V>(HALF_PI_REST<V>), rest)), y);
}
template <class V>
TC_INLINE Bits<V> is_moderate(V size) {
  return (size > 1 / ROOMY<V>)&(size < ROOMY<V>);
}
TC_SERIES atan2(V y, V x) {
  return patched(angle_of(y, x), is_moderate(magnitude(x) + magnitude(y)), TC_LIBRARY(atan2(x, y)), y, x);
}
TC_SERIES atan(V x) { return angle_of(x, all<V>(1)); }
TC_SERIES asin(V x) { return angle_of(x, sqrt(fma(x, -x, all<V>(1)))); }
TC_SERIES acos(V x) { return angle_of(sqrt(fma(x, -x, all<V>(1))), x); }
TC_SERIES hypot(V x, V y) {
  const V size = magnitude(x) + magnitude(y);
  return patched(sqrt(fma(x, x, y * y)), is_moderate(size) | (size == 0), TC_LIBRARY(hypot(x, y)), x, y);
}
// The quotient may have rounded up to a whole number, but never down past one.
TC_SERIES fmod(V x, V y) {
  const V a = magnitude(x), b = magnitude(y), times = floor(a / b), rest = fma(-times, b, a);
  const auto covered = (times < number<V>(0x1p22, 0x1p51)) & (b < INFINITE<V>);
  return patched(with_sign_of(rest < 0 ? fma(1 - times, b, a) : rest, x), covered, TC_LIBRARY(fmod(x, y)), x, y);
}

// Chebyshev fits of (1 + 2x) exp(x^2) erfc(x) in (x - 4) / (x + 4), up to where erfc underflows.
constexpr double ERFC_SINGLE[] = {1.23299509,   -0.139620542,  0.0153826886, 0.0680754628,  -0.101101244,
                                  0.0939230625, -0.0658284973, 0.0367540286, -0.0177000525, 0.00461606659};
constexpr double ERFC_DOUBLE[] = {
    1.2329951186255526,      -0.13962111684056286,    0.015379652102621042,    0.068097054254734141,
    -0.10103906603637069,    0.093732834996888933,    -0.066330365811081954,   0.037167515561271472,
    -0.016197734064610132,   0.0050319697636528474,   -0.00075777330274426227, -0.00019925553039734192,
    0.000150622079740619,    -2.4403163176592525e-05, -1.1224365307564075e-05, 5.718043609773559e-06,
    3.0071444837511043e-07,  -8.3561472192893471e-07, 6.318100986366053e-08,   1.1588542956541467e-07,
    -7.7832961150222925e-09, -1.3911553945327151e-08, -1.89478761006264e-09};
template <class V>
constexpr double erfc_term(int k) {
  return sizeof(lane<V>) == 4 ? ERFC_SINGLE[k] : ERFC_DOUBLE[k];
}
TC_SERIES erfc(V x) {
  const V a = at_most(magnitude(x), by_type<V>(10.2, 27.4)), square = a * a;
  const Exponential<V> decay(-square, fma(a, -a, square));
  const V ratio = sum<erfc_term<V>, by_type<V>(10, 23)>((a - 4) / (a + 4)) / (1 + 2 * a);
  const V tail = scaled(fma(decay.fraction, ratio, ratio), decay.rounded);
  return x < 0 ? 2 - tail : tail;
}
TC_SERIES erf(V x) {
  const V a = magnitude(x);
  return a < lane<V>(0.75) ? x * sum<erf_term, 15>(x * x) : with_sign_of(1 - erfc(a), x);
}

}  // namespace tc::kernels::series
