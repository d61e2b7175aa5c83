// The register tile under every matrix product: up to six rows times one panel, whose elements are `Stored`.
#pragma once
#include "matrix.h"

namespace tc::kernels {
namespace {

template <class T> struct register_of { typedef T type __attribute__((vector_size(W * 4), aligned(sizeof(T)), may_alias)); };
template <class T> using Register = typename register_of<T>::type;
template <class T> constexpr int LANES = W * 4 / sizeof(T);
constexpr int VECTORS = TC_PANEL / W;
constexpr int UNROLL = 4;

TC_INLINE vf32 widened(const float* p) { return load(p); }
TC_INLINE Register<double> widened(const double* p) { return *(const Register<double>*)p; }
TC_INLINE vf32 widened(const bfloat16* p) { return from_bfloat16(load(&p->bits)); }
TC_INLINE vf32 widened(const float16* p) { return from_float16(load(&p->bits)); }
TC_INLINE vf32 widened(const int8_t* p) { return convert<vf32>(widen(load(p))); }

template <class T> struct Tile {
  const T* a;
  int64_t a_stride;
  const void* b;
  T* c;
  int64_t c_stride, depth;
  bool accumulate;
  const char* upcoming;
  int64_t prefetch_step;  // bytes for each UNROLL steps of depth
};

template <class T, class Stored, int Rows, int Vectors> void tile(const Tile<T>& t) {
  Register<T> sum[Rows][Vectors];
  TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) sum[r][v] = Register<T>{};
  const T* a = t.a;
  const Stored* b = (const Stored*)t.b;
  const int64_t stride = t.a_stride;
  auto step = [&](int k) __attribute__((always_inline)) {
    Register<T> column[Vectors];
    TC_UNROLLED(v, Vectors) column[v] = widened(b + k * PANEL<T> + v * LANES<T>);
    TC_UNROLLED(r, Rows) {
      T x = a[r * stride + k];
      TC_UNROLLED(v, Vectors) sum[r][v] += x * column[v];
    }
  };
  int64_t left = t.depth;
  if constexpr (Vectors == VECTORS && sizeof(T) == 4) {
    const char* upcoming = t.upcoming;
    const int64_t advance = t.prefetch_step;
    for (; left >= UNROLL; left -= UNROLL, a += UNROLL, b += UNROLL * PANEL<T>, upcoming += advance) {
      for (int64_t line = 0; line < advance; line += 64) __builtin_prefetch(upcoming + line, 0, 2);
      TC_UNROLLED(k, UNROLL) step(k);
    }
  }
  for (; left; --left, ++a, b += PANEL<T>) step(0);
  T* c = t.c;
  const int64_t c_stride = t.c_stride;
  auto at = [&](int r, int v) __attribute__((always_inline)) { return (Register<T>*)(c + r * c_stride + v * LANES<T>); };
  if (t.accumulate) TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) sum[r][v] += *at(r, v);
  TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) *at(r, v) = sum[r][v];
}

template <class T> using TileFunction = void (*)(const Tile<T>&);
template <class T, class Stored, int Vectors>
constexpr TileFunction<T> TILES[TILE_ROWS] = {tile<T, Stored, 1, Vectors>, tile<T, Stored, 2, Vectors>, tile<T, Stored, 3, Vectors>,
                                              tile<T, Stored, 4, Vectors>, tile<T, Stored, 5, Vectors>, tile<T, Stored, 6, Vectors>};

// Tiles are of nearly equal height, since a low one cannot hide the latency of its additions. They share the prefetch.
template <class T> TC_INLINE void run_tiles(const Panel<T>& p, const TileFunction<T>* by_height) {
  const uint32_t count = uint32_t(p.rows + TILE_ROWS - 1) / TILE_ROWS, rounds = p.depth / UNROLL;
  const uint32_t height = uint32_t(p.rows) / count, taller = uint32_t(p.rows) % count;
  const int64_t step = p.upcoming_bytes && rounds ? (uint32_t(p.upcoming_bytes) - 1) / (count * rounds) + 1 : 0;
  Tile<T> t{p.a, p.a_stride, p.b, p.c, p.c_stride, p.depth, p.accumulate, (const char*)p.upcoming, step};
  Block<T> done;
  if (p.finish) done = *p.block;
  for (uint32_t i = 0; i < count; ++i) {
    const int64_t here = height + (i < taller);
    by_height[here - 1](t);
    t.a += here * p.a_stride;
    t.c += here * p.c_stride;
    t.upcoming += step * rounds;
    if (!p.finish) continue;
    done.rows = here;
    p.finish(*p.args, done);
    done.row += here, done.data += here * done.stride, done.second += here * done.stride;
  }
}

}  // namespace
}  // namespace tc::kernels
