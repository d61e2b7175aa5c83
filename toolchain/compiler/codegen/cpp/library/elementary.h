// The floating-point functions that vector_math.h lacks. They come from series.h, or without a fused multiply-add from
// the C library, lane by lane.
#pragma once
#include "vector_math.h"

#define TC_BY_LANE(name, T, call)                  \
  TC_INLINE vec<T> name(vec<T> x) {                \
    for (int l = 0; l < W; ++l) x[l] = call(x[l]); \
    return x;                                      \
  }
#define TC_BY_LANE_2(name, T, call)                      \
  TC_INLINE vec<T> name(vec<T> x, vec<T> y) {            \
    for (int l = 0; l < W; ++l) x[l] = call(x[l], y[l]); \
    return x;                                            \
  }

#if defined(__FMA__) || defined(__aarch64__)
#include "series.h"
// They are templates, so that a kernel compiles only those that it calls.
#define TC_DOUBLE(name)                                         \
  template <class V>                                            \
  TC_INLINE V name(V x) {                                       \
    return by_registers(TC_LAMBDA(series::name(a), auto a), x); \
  }
#define TC_UNARY(name) TC_DOUBLE(name)
#define TC_BINARY(name)                                                       \
  template <class V>                                                          \
  TC_INLINE V name(V x, V y) {                                                \
    return by_registers(TC_LAMBDA(series::name(a, b), auto a, auto b), x, y); \
  }
#else
#define TC_DOUBLE(name) TC_BY_LANE(name, double, __builtin_##name)
#define TC_UNARY(name) \
  TC_DOUBLE(name)      \
  TC_BY_LANE(name, float, __builtin_##name##f)
#define TC_BINARY(name) TC_BY_LANE_2(name, double, __builtin_##name) TC_BY_LANE_2(name, float, __builtin_##name##f)
#endif

namespace tc::kernels {

TC_DOUBLE(exp)
TC_DOUBLE(log)
TC_DOUBLE(erf)
TC_DOUBLE(tanh)
TC_DOUBLE(sqrt)
TC_UNARY(exp2)
TC_UNARY(expm1)
TC_UNARY(log2)
TC_UNARY(log10)
TC_UNARY(log1p)
TC_UNARY(erfc)
TC_UNARY(sin)
TC_UNARY(cos)
TC_UNARY(tan)
TC_UNARY(asin)
TC_UNARY(acos)
TC_UNARY(atan)
TC_UNARY(sinh)
TC_UNARY(cosh)
TC_UNARY(asinh)
TC_UNARY(acosh)
TC_UNARY(atanh)
TC_BINARY(fmod)
TC_BINARY(pow)
TC_BINARY(atan2)
TC_BINARY(hypot)
TC_BINARY(nextafter)
TC_BY_LANE(lgamma, double, __builtin_lgamma)
TC_BY_LANE(lgamma, float, __builtin_lgammaf)

template <class V>
TC_INLINE V rsqrt(V x) {
  return 1 / sqrt(x);
}
template <class V>
TC_INLINE V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}
template <class V>
TC_INLINE V exp_of_nonpositive(V x) {
  return exp(x);
}

}  // namespace tc::kernels
