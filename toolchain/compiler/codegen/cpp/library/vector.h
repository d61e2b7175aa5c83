// Vectors of TC_LANES elements and the scalar operators on them, in the compiler's vector extensions.
// No intrinsics header is included: parsing one would take longer than compiling a kernel.
// A bool is an int32 lane of all ones or all zeros, and a float of 8 or 16 bits is its bits.
#pragma once
#include "tasks.h"

#define TC_EACH_LANE _Pragma("GCC unroll 16") for (int l = 0; l < W; ++l)
#define TC_UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < n; ++i)

namespace tc::kernels {

constexpr int W = TC_LANES;

template <class T, int N = W>
struct vector_of {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
using vec = typename vector_of<T>::type;
template <class V>
auto first_lane(V v) {
  return v[0];
}
template <class V>
using lane = decltype(first_lane(V{}));

typedef vec<uint8_t> vu8;
typedef vec<uint16_t> vu16;
typedef vec<uint32_t> vu32;
typedef vec<uint64_t> vu64;
typedef vec<int8_t> vi8;
typedef vec<int16_t> vi16;
typedef vec<int32_t> vi32;
typedef vec<int64_t> vi64;
typedef vec<float> vf32;
typedef vec<double> vf64;
typedef vi32 vbool;
typedef vu16 vf16;
typedef vu16 vbf16;
typedef vu8 vf8e4m3;
typedef vu8 vf8e5m2;

template <class To, class From>
TC_INLINE To bits(From v) {
  static_assert(sizeof(To) == sizeof(From));
  To r;
  __builtin_memcpy(&r, &v, sizeof r);
  return r;
}
template <class To, class From>
TC_INLINE To convert(From v) {
  return __builtin_convertvector(v, To);
}
template <class V>
TC_INLINE V splat(lane<V> x) {
  return x - V{};  // x - 0 keeps the sign of a zero
}

// A vector of 64-bit lanes takes two registers, and GCC would compare it lane by lane. So this applies `function` to
// one register of each operand at a time.
template <class V>
constexpr bool is_wide = sizeof(V) == 8 * W;
template <class F, class V, class... Others>
TC_INLINE auto by_registers(F function, V first, Others... others) {
  if constexpr (is_wide<V>) {
    struct Halves {
      typename vector_of<lane<V>, W / 2>::type low, high;
    };
    const decltype(function(Halves{}.low, bits<Halves>(others).low...)) results[] = {
        function(bits<Halves>(first).low, bits<Halves>(others).low...),
        function(bits<Halves>(first).high, bits<Halves>(others).high...)};
    vec<decltype(first_lane(results[0]))> whole;
    __builtin_memcpy(&whole, results, sizeof whole);
    return whole;
  } else {
    return function(first, others...);
  }
}
#define TC_LAMBDA(result, ...) [](__VA_ARGS__) __attribute__((always_inline)) { return result; }
#define TC_COMPARE_WIDE(a, test, b) by_registers(TC_LAMBDA(x test y, auto x, auto y), a, b)

TC_INLINE vi32 lane_numbers() {
  vi32 r = {};
  TC_EACH_LANE r[l] = l;
  return r;
}
TC_INLINE vbool first_lanes(int n) { return lane_numbers() < n; }
// The lanes l in which `Step * l + start >= 0`.
template <int Step>
TC_INLINE vbool lanes_not_negative(int64_t start) {
  return lane_numbers() * Step >= -int32_t(smaller(larger(start, -(1 << 30)), 1 << 30));
}
template <class M>
TC_INLINE vbool as_bool(M comparison) {
  return convert<vbool>(comparison);
}
template <class V>
TC_INLINE V where(vbool c, V a, V b) {
  typedef decltype(a < b) M;
  if constexpr (sizeof(V) == sizeof(vbool)) return c < 0 ? a : b;
  M m = convert<M>(c);
  return bits<V>((bits<M>(a) & m) | (bits<M>(b) & ~m));
}

template <class T>
TC_INLINE vec<T> load(const T* p) {
  vec<T> v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}
template <class T>
TC_INLINE void store(T* p, vec<T> v) {
  __builtin_memcpy(p, &v, sizeof v);
}

// The first n lanes. Memory beyond them is not touched, and the other lanes load as zero.
template <class T>
TC_INLINE vec<T> load(const T* p, int n) {
#if TC_LANES == 16 && defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return bits<vec<T>>(__builtin_ia32_loadups512_mask((const float*)p, vf32{}, (1u << n) - 1));
#elif TC_LANES == 8 && defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return bits<vec<T>>(__builtin_ia32_maskloadps256((const vf32*)p, first_lanes(n)));
#endif
  T lanes[W] = {};
  for (int l = 0; l < n; ++l) lanes[l] = p[l];
  return load(lanes);
}
template <class T>
TC_INLINE void store(T* p, vec<T> v, int n) {
#if TC_LANES == 16 && defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return __builtin_ia32_storeups512_mask((float*)p, bits<vf32>(v), (1u << n) - 1);
#endif
  TC_EACH_LANE if (l < n) p[l] = v[l];
}

// The lanes of `a` followed by those of `b`, at the positions `from`.
template <class V>
TC_INLINE V shuffled(V a, V b, vi32 from) {
#ifdef __clang__
  V r = {};
  TC_EACH_LANE r[l] = from[l] < W ? a[from[l]] : b[from[l] - W];
  return r;
#else
  return __builtin_shuffle(a, b, convert<decltype(a < a)>(from));
#endif
}

// The elements p[Step * l], for a step of -1 or 2. No memory outside their range is touched.
template <int Step, class T>
TC_INLINE vec<T> load_every(const T* p) {
  const vi32 l = lane_numbers();
  if constexpr (Step < 0)
    return shuffled(load(p - (W - 1)), vec<T>{}, W - 1 - l);
  else
    return shuffled(load(p), load(p + W - 1), 2 * l - (2 * l >= W));
}

// The elements p[l] in the lanes where `wanted` holds, and zeros in the others, whose memory is not touched.
template <class T>
TC_INLINE vec<T> load_where(const T* p, vbool wanted) {
#if TC_LANES == 16 && defined(__AVX512DQ__) && __has_builtin(__builtin_ia32_cvtd2mask512)
  if constexpr (sizeof(T) == 4)
    return bits<vec<T>>(__builtin_ia32_loadups512_mask((const float*)p, vf32{}, __builtin_ia32_cvtd2mask512(wanted)));
#elif TC_LANES == 8 && defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return bits<vec<T>>(__builtin_ia32_maskloadps256((const vf32*)p, wanted));
#endif
  T lanes[W] = {};
  for (int l = 0; l < W; ++l) lanes[l] = wanted[l] ? p[l] : 0;
  return load(lanes);
}

// Trades the lanes of `a` that have the bit `Distance` in their number for those of `b` that do not.
template <int Distance, class V>
TC_INLINE void trade_lanes(V& a, V& b) {
  V low = a, high = b;
#ifdef __clang__
  TC_EACH_LANE if (l & Distance) low[l] = b[l - Distance], high[l - Distance] = a[l];
#else
  const auto lanes = convert<decltype(a < a)>(lane_numbers());
  low = __builtin_shuffle(a, b, lanes & Distance ? lanes + (W - Distance) : lanes);
  high = __builtin_shuffle(a, b, lanes & Distance ? lanes + W : lanes + Distance);
#endif
  a = low, b = high;
}

template <int Distance = W / 2, class V>
TC_INLINE void transpose_square(V* square) {
  TC_UNROLLED(i, W) if (!(i & Distance)) trade_lanes<Distance>(square[i], square[i + Distance]);
  if constexpr (Distance > 1) transpose_square<Distance / 2>(square);
}

template <class T>
TC_INLINE T* either_place(bool first, T* a, T* b) {
  return (T*)((uint64_t)b ^ (((uint64_t)a ^ (uint64_t)b) & -uint64_t(first)));
}

// The maximum and the minimum with a bound that is no NaN. Each is one instruction, which GCC does not find by itself.
TC_INLINE vf32 not_below(vf32 x, vf32 bound) {
#if TC_LANES == 16 && defined(__AVX512F__) && __has_builtin(__builtin_ia32_maxps512_mask)
  return __builtin_ia32_maxps512_mask(bound, x, x, -1, 4);
#elif TC_LANES == 8 && __has_builtin(__builtin_ia32_maxps256)
  return __builtin_ia32_maxps256(bound, x);
#else
  return bound > x ? bound : x;
#endif
}
TC_INLINE vf32 not_above(vf32 x, vf32 bound) {
#if TC_LANES == 16 && defined(__AVX512F__) && __has_builtin(__builtin_ia32_minps512_mask)
  return __builtin_ia32_minps512_mask(bound, x, x, -1, 4);
#elif TC_LANES == 8 && __has_builtin(__builtin_ia32_minps256)
  return __builtin_ia32_minps256(bound, x);
#else
  return bound < x ? bound : x;
#endif
}
template <class V>
constexpr bool is_float32 = false;
template <>
inline constexpr bool is_float32<vf32> = true;

// These five also take single elements, for scans and scatters.
template <class V>
TC_INLINE V add(V a, V b) {
  return a + b;
}
template <class V>
TC_INLINE V mul(V a, V b) {
  return a * b;
}
template <class V>
TC_INLINE V maximum(V a, V b) {
  if constexpr (is_wide<V>)
    return by_registers(TC_LAMBDA(maximum(x, y), auto x, auto y), a, b);
  else if constexpr (is_float32<V>)
    return b != b ? b : not_below(a, b);
  else
    return (a < b) | (b != b) ? b : a;
}
template <class V>
TC_INLINE V minimum(V a, V b) {
  if constexpr (is_wide<V>)
    return by_registers(TC_LAMBDA(minimum(x, y), auto x, auto y), a, b);
  else if constexpr (is_float32<V>)
    return b != b ? b : not_above(a, b);
  else
    return (b < a) | (b != b) ? b : a;
}
template <class V>
TC_INLINE V either(V a, V b) {
  return a | b;
}
template <class V>
TC_INLINE V both(V a, V b) {
  return a & b;
}

// Combines all lanes pairwise. Every lane of the result holds the answer.
template <class V, class F>
TC_INLINE V across_lanes(V v, F combine) {
  _Pragma("GCC unroll 4") for (int distance = W / 2; distance; distance /= 2) {
#ifdef __clang__
    V other = {};
    TC_EACH_LANE other[l] = v[l ^ distance];
#else
    V other = __builtin_shuffle(v, convert<decltype(v < v)>(lane_numbers() ^ distance));
#endif
    v = combine(v, other);
  }
  return splat<V>(v[0]);
}

// A float32 sum whose error does not grow with its length: each stretch of terms is added to a total in float64.
struct LongSum {
  static constexpr int STRETCH = 32;
  typedef vector_of<double, W / 2>::type Totals;
  vf32 recent;
  int count;
  Totals low, high;

  __attribute__((always_inline)) void flush() {
    struct Halves {
      vector_of<float, W / 2>::type low, high;
    };
    low += convert<Totals>(bits<Halves>(recent).low);
    high += convert<Totals>(bits<Halves>(recent).high);
    recent = vf32{};
    count = 0;
  }
  __attribute__((always_inline)) vf32 by_lane() {
    flush();
    vf32 result = {};
    TC_UNROLLED(l, W / 2) result[l] = low[l], result[l + W / 2] = high[l];
    return result;
  }
  __attribute__((always_inline)) vf32 across_lanes() {
    flush();
    const Totals both = low + high;
    double total = 0;
    TC_UNROLLED(l, W / 2) total += both[l];
    return splat<vf32>(total);
  }
};
TC_INLINE LongSum add(LongSum sum, vf32 term) {
  sum.recent += term;
  if (++sum.count == LongSum::STRETCH) sum.flush();
  return sum;
}

TC_INLINE bool any_lane(vbool c) {
#if TC_LANES == 16 && __has_builtin(__builtin_ia32_cvtd2mask512) && defined(__AVX512DQ__)
  return __builtin_ia32_cvtd2mask512(c) != 0;
#elif TC_LANES == 8 && defined(__AVX__)
  return __builtin_ia32_movmskps256(bits<vf32>(c)) != 0;
#else
  return across_lanes(c, either<vbool>)[0] != 0;
#endif
}

// The running combination along the lanes, after `carry`, which becomes the last of them. It is computed by doubling if
// the order of the operations does not matter.
template <class V, class F>
TC_INLINE V scan_lanes(V v, lane<V>& carry, lane<V> identity, F combine, bool any_order) {
#ifndef __clang__
  if (any_order && sizeof(lane<V>) >= 4) {
    auto in_register = [&](auto part) __attribute__((always_inline)) {
      typedef decltype(part) Part;
      constexpr int count = sizeof part / sizeof identity;
      decltype(part < part) numbers = {};
      TC_UNROLLED(l, count) numbers[l] = l;
      _Pragma("GCC unroll 4") for (int distance = 1; distance < count; distance *= 2) {
        const auto from =
            numbers < lane<decltype(numbers)>(distance) ? numbers + count : numbers - lane<decltype(numbers)>(distance);
        part = combine(__builtin_shuffle(part, splat<Part>(identity), from), part);
      }
      part = combine(splat<Part>(carry), part);
      carry = part[count - 1];
      return part;
    };
    return by_registers(in_register, v);
  }
#endif
  TC_EACH_LANE v[l] = carry = combine(carry, v[l]);
  return v;
}
// Whether no product of some of the lanes can overflow or underflow in float64.
TC_INLINE bool is_safe_to_multiply(vf32 x) {
  const vf32 size = x < 0 ? -x : x;
  return !any_lane((size > 0x1p60f) | ((size < 0x1p-60f) & (size != 0)));
}

// Whether `x` displaces `best` in an argmax or argmin: NaN beats every number, and the earlier of equals stays.
template <bool Largest, class V>
TC_INLINE auto beats(V x, V best) {
  return (Largest ? x > best : x < best) | ((x != x) & (best == best));
}
template <bool Largest, class V>
TC_INLINE vi64 best_position(V best, vi64 position) {
  int winner = 0;
  for (int l = 1; l < W; ++l) {
    bool tie = !beats<Largest>(best[winner], best[l]);
    if (beats<Largest>(best[l], best[winner]) || (tie && position[l] < position[winner])) winner = l;
  }
  return splat<vi64>(position[winner]);
}

template <class V>
TC_INLINE V magnitude(V a) {
  typedef decltype(a < a) M;
  if constexpr (lane<V>(0.5) != 0) return bits<V>(bits<M>(a) & ~bits<M>(-V{}));
  return a < 0 ? -a : a;
}
template <class V>
TC_INLINE V with_sign_of(V a, V b) {
  typedef decltype(a < a) M;
  return bits<V>(bits<M>(magnitude(a)) | (bits<M>(b) & bits<M>(-V{})));
}

}  // namespace tc::kernels
