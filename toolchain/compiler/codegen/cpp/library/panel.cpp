// The register tile under every matrix product, for element type TC_REAL.
#include "matrix.h"

namespace tc {
namespace {

typedef TC_REAL Real;
constexpr int LANES = W * 4 / sizeof(Real);  // of one register
constexpr int VECTORS = PANEL<Real> / LANES;
constexpr int ROWS = 6;
constexpr int UNROLL = 4;
typedef Real Register __attribute__((vector_size(W * 4), aligned(sizeof(Real)), may_alias));

struct Tile {
  const Real* a;
  int64_t a_stride;
  const Real* b;
  Real* c;
  int64_t c_stride, depth;
  bool accumulate;
  const char* upcoming;
  int64_t prefetch_step;  // bytes for each UNROLL steps of depth
};

#define TC_UNROLLED(i, n) _Pragma("GCC unroll 8") for (int i = 0; i < n; ++i)

template <int Rows, int Vectors> void tile(const Tile& t) {
  Register sum[Rows][Vectors];
  TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) sum[r][v] = Register{};
  const Real *a = t.a, *b = t.b;
  const int64_t stride = t.a_stride;
  auto step = [&](int k) __attribute__((always_inline)) {
    Register column[Vectors];
    TC_UNROLLED(v, Vectors) column[v] = *(const Register*)(b + k * PANEL<Real> + v * LANES);
    TC_UNROLLED(r, Rows) {
      Real x = a[r * stride + k];
      TC_UNROLLED(v, Vectors) sum[r][v] += x * column[v];
    }
  };
  int64_t left = t.depth;
  if constexpr (Vectors == VECTORS && sizeof(Real) == 4) {
    const char* upcoming = t.upcoming;
    const int64_t advance = t.prefetch_step;
    for (; left >= UNROLL; left -= UNROLL, a += UNROLL, b += UNROLL * PANEL<Real>, upcoming += advance) {
      TC_UNROLLED(line, TC_PREFETCH_LINES) __builtin_prefetch(upcoming + 64 * line, 0, 2);
      TC_UNROLLED(k, UNROLL) step(k);
    }
  }
  for (; left; --left, ++a, b += PANEL<Real>) step(0);
  Real* c = t.c;
  const int64_t c_stride = t.c_stride;
  if (t.accumulate) TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) sum[r][v] += *(Register*)(c + r * c_stride + v * LANES);
  TC_UNROLLED(r, Rows) TC_UNROLLED(v, Vectors) *(Register*)(c + r * c_stride + v * LANES) = sum[r][v];
}

typedef void TileFunction(const Tile&);
#define TC_TILES(v) {tile<1, v>, tile<2, v>, tile<3, v>, tile<4, v>, tile<5, v>, tile<6, v>}
constexpr TileFunction* TILES[2][ROWS] = {TC_TILES(VECTORS / 2), TC_TILES(VECTORS)};

}  // namespace

template <class T>
void multiply_panel(const T* a, int64_t a_stride, const T* b, T* c, int64_t c_stride, int64_t rows, int64_t columns,
                    int64_t depth, bool accumulate, const T* upcoming) {
  TileFunction* const* shapes = TILES[columns > PANEL<T> / 2];
  // Tiles are of nearly equal height, since a low one cannot hide the latency of its additions. They share the prefetch.
  uint32_t count = uint32_t(rows + ROWS - 1) / ROWS, height = uint32_t(rows) / count, taller = uint32_t(rows) % count;
  int64_t step = smaller((UNROLL * uint32_t(PANEL<T> * sizeof(T)) + count - 1) / count, 64 * TC_PREFETCH_LINES);
  Tile t{a, a_stride, b, c, c_stride, depth, accumulate, (const char*)(upcoming ? upcoming : b), upcoming ? step : 0};
  for (uint32_t i = 0; i < count; ++i) {
    int64_t here = height + (i < taller);
    shapes[here - 1](t);
    t.a += here * a_stride;
    t.c += here * c_stride;
    t.upcoming += t.prefetch_step * (depth / UNROLL);
  }
}

template <class T> void transpose_panel(const T* from, int64_t stride, int64_t rows, int64_t depth, T* to) {
  typedef T Quad __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));
  for (int64_t r = 0; r < PANEL<T>; r += 4) {
    for (int64_t k = 0; k < depth; k += 4) {
      Quad q[4];
      TC_UNROLLED(i, 4) q[i] = r + i < rows ? *(const Quad*)(from + (r + i) * stride + k) : Quad{};
      Quad low01 = {q[0][0], q[1][0], q[0][1], q[1][1]}, high01 = {q[0][2], q[1][2], q[0][3], q[1][3]};
      Quad low23 = {q[2][0], q[3][0], q[2][1], q[3][1]}, high23 = {q[2][2], q[3][2], q[2][3], q[3][3]};
      T* out = to + k * PANEL<T> + r;
      *(Quad*)out = Quad{low01[0], low01[1], low23[0], low23[1]};
      *(Quad*)(out + PANEL<T>) = Quad{low01[2], low01[3], low23[2], low23[3]};
      *(Quad*)(out + 2 * PANEL<T>) = Quad{high01[0], high01[1], high23[0], high23[1]};
      *(Quad*)(out + 3 * PANEL<T>) = Quad{high01[2], high01[3], high23[2], high23[3]};
    }
  }
}

template void multiply_panel(const Real*, int64_t, const Real*, Real*, int64_t, int64_t, int64_t, int64_t, bool, const Real*);
template void transpose_panel(const Real*, int64_t, int64_t, int64_t, Real*);

}  // namespace tc
