// The register tile under every matrix product: up to six rows times one panel, whose elements are `Stored`.
#pragma once
#include "matrix.h"

namespace tc::kernels {
namespace {

template <class T>
struct register_of {
  typedef T type __attribute__((vector_size(W * 4), aligned(sizeof(T)), may_alias));
};
template <class T>
using Register = typename register_of<T>::type;
template <class T>
constexpr int LANES = W * 4 / sizeof(T);
constexpr int VECTORS = TC_PANEL / W;
constexpr int UNROLL = 4;

TC_INLINE vf32 widened(const float* p) { return load(p); }
TC_INLINE Register<double> widened(const double* p) { return *(const Register<double>*)p; }
TC_INLINE vf32 widened(const bfloat16* p) { return from_bfloat16(load(&p->bits)); }
TC_INLINE vf32 widened(const float16* p) { return from_float16(load(&p->bits)); }
TC_INLINE vf32 widened(const int8_t* p) { return convert<vf32>(widen(load(p))); }
TC_INLINE vf32 widened(const float8_e4m3fn* p) { return from_float8_e4m3fn(load(&p->bits)); }
TC_INLINE vf32 widened(const float8_e5m2* p) { return from_float8_e5m2(load(&p->bits)); }

template <class V>
TC_INLINE void multiply_add(V& sum, V a, V b) {
#if defined(__FMA__) && !defined(__clang__)
  if constexpr (sizeof(lane<V>) == 4) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum += a * b;
}

// For each UNROLL steps. A high tile is one of several that share the prefetch, and a low one is alone.
template <class Stored, int Rows>
constexpr int PREFETCH_LINES = (UNROLL * TC_PANEL * sizeof(Stored) / (Rows > LOW_ROWS ? 2 : 1) + 63) / 64;

// Many tiles leave each a small share of the prefetch. Lines beyond it would only be asked for again and again.
template <int Most>
TC_INLINE void prefetch_share(const char* upcoming, int64_t share) {
  constexpr int ALWAYS = Most < 2 ? Most : 2;
  TC_UNROLLED(line, ALWAYS) __builtin_prefetch(upcoming + 64 * line, 0, 2);
  if (share > 64 * ALWAYS) TC_UNROLLED(line, Most - ALWAYS) __builtin_prefetch(upcoming + 64 * (ALWAYS + line), 0, 2);
}

template <class T>
struct Tile {
  const T* a;
  int64_t a_stride;
  const void* b;
  T* c;
  int64_t c_stride, depth;
  bool accumulate;
  const char* upcoming;
  int64_t prefetch_step;  // bytes for each UNROLL steps of depth
  int64_t b_stride;
};

template <class T, class Stored, int Rows, int Vectors>
void tile(const Tile<T>& t) {
  Register<T> sum[Rows][Vectors];
  TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) sum[r][v] = Register<T>{};
  const char *upper = (const char*)t.a, *lower = (const char*)(t.a + (Rows > 3 ? 3 * t.a_stride : 0));
  const Stored* b = (const Stored*)t.b;
  const int64_t b_stride = t.b_stride;
  int64_t stride = t.a_stride * sizeof(T);
  auto step = [&](int k) __attribute__((always_inline)) {
    const Stored* const first = b + k * PANEL<T>;
    auto weights = [first, b_stride](int v) __attribute__((always_inline)) {
      return widened(first + v / VECTORS * b_stride + v % VECTORS * LANES<T>);
    };
    Register<T> column[Vectors];
    if (Rows > 1) TC_UNROLLED(v, Vectors) column[v] = weights(v);
    TC_UNROLLED(r, Rows) {
      // Left alone, GCC keeps an offset for each row and step, runs out of registers, and moves the sums about.
      __asm__ volatile("" : "+r"(stride));
      T x = ((const T*)((r < 3 ? upper : lower) + r % 3 * stride))[k];
      TC_UNROLLED(v, Vectors) {
        // A single row uses each vector at once. A whole strip's would not fit the registers beside the sums.
        if (Rows == 1) column[v] = weights(v);
        multiply_add(sum[r][v], x - Register<T>{}, column[v]);
      }
    }
  };
  auto advance = [&](int steps) { upper += steps * sizeof(T), lower += steps * sizeof(T), b += steps * PANEL<T>; };
  int64_t left = t.depth;
  if constexpr ((Vectors == VECTORS || Vectors == VECTORS / 2) && sizeof(T) == 4) {
    const char* upcoming = t.upcoming;
    const int64_t further = t.prefetch_step;
    for (; left >= UNROLL; left -= UNROLL, advance(UNROLL), upcoming += further) {
      prefetch_share<PREFETCH_LINES<Stored, Rows>>(upcoming, further);
      TC_UNROLLED(k, UNROLL) step(k);
    }
  }
  for (; left; --left, advance(1)) step(0);
  // Each pass walks its own pointer. GCC would otherwise work out every vector's address first, and spill them.
  const int64_t c_stride = t.c_stride;
  T* c = t.c;
  if (t.accumulate) {
    const T* before = c;
    __asm__ volatile("" : "+r"(before));
    TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) sum[r][v] += widened(before + r * c_stride + v * LANES<T>);
  }
  TC_UNROLLED(r, Rows) {
    TC_UNROLLED(v, Vectors)((Register<T>*)c)[v] = sum[r][v];
    c += c_stride;
  }
}

template <class T>
using TileFunction = void (*)(const Tile<T>&);
template <class T, class Stored, int Vectors>
constexpr TileFunction<T> TILES[TILE_ROWS] = {tile<T, Stored, 1, Vectors>, tile<T, Stored, 2, Vectors>,
                                              tile<T, Stored, 3, Vectors>, tile<T, Stored, 4, Vectors>,
                                              tile<T, Stored, 5, Vectors>, tile<T, Stored, 6, Vectors>};

template <class T, class Stored>
constexpr TileFunction<T> STRIP_TILE[] = {tile<T, Stored, 1, STRIP / LANES<T>>};

// Calls `run(number, first row, rows)` for each tile, and then `finish`, if it is set, on those rows.
// Tiles are of nearly equal height, since a low one cannot hide the latency of its additions.
template <int Tallest, class T, class Run>
TC_INLINE void for_each_tile(const Panel<T>& p, BlockFunction<T> finish, const Run& run) {
  const uint32_t count = uint32_t(p.rows + Tallest - 1) / Tallest;
  const uint32_t height = uint32_t(p.rows) / count, taller = uint32_t(p.rows) % count;
  Block<T> done;
  if (finish) done = *p.block;
  for (uint32_t i = 0, first = 0; i < count; ++i) {
    const int64_t here = height + (i < taller);
    run(i, first, here);
    first += here;
    if (!finish) continue;
    done.rows = here;
    finish(*p.args, done);
    done.row += here, done.data += here * done.stride, done.second += here * done.stride;
  }
}

// The tiles share the prefetch.
template <int Tallest = TILE_ROWS, class T>
TC_INLINE void run_tiles(const Panel<T>& p, const TileFunction<T>* by_height) {
  const uint32_t count = uint32_t(p.rows + Tallest - 1) / Tallest, rounds = p.depth / UNROLL;
  const int64_t step = p.upcoming_bytes && rounds ? (uint32_t(p.upcoming_bytes) - 1) / (count * rounds) + 1 : 0;
  Tile<T> t{p.a,  p.a_stride, p.b, p.c, p.c_stride, p.depth, p.accumulate, (const char*)(step ? p.upcoming : p.b),
            step, p.b_stride};
  for_each_tile<Tallest>(p, p.finish, [&](int64_t, int64_t, int64_t height) __attribute__((always_inline)) {
    by_height[height - 1](t);
    t.a += height * p.a_stride;
    t.c += height * p.c_stride;
    t.upcoming += step * rounds;
  });
}

}  // namespace
}  // namespace tc::kernels
