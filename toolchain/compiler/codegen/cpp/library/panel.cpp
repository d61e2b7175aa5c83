// Products with one panel, and transposition, for element type TC_REAL.
#include "tile.h"

namespace tc::kernels {

template <class T>
void multiply_panel(const Panel<T>& p) {
  static constexpr const TileFunction<T>* by_width[] = {TILES<T, T, 1>, TILES<T, T, 2>,
#if TC_PANEL / TC_LANES == 4
                                                        TILES<T, T, 3>, TILES<T, T, 4>
#endif
  };
  if constexpr (sizeof(T) == 4) {
    if (p.b_stride) return run_tiles(p, STRIP_TILE<T, T>);
  }
  run_tiles(p, by_width[round_up(p.columns, W) / LANES<T> - 1]);
}

template <class T>
void transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to, int64_t to_stride) {
  for (int64_t r = 0; r < rows; r += W) {
    for (int64_t c = 0; c < columns; c += W) {
      if constexpr (sizeof(T) == 4) {
        vec<T> square[W];
        TC_UNROLLED(i, W) square[i] = r + i < rows ? load(from + (r + i) * from_stride + c) : vec<T>{};
        transpose_square(square);
        TC_UNROLLED(j, W) store(to + (c + j) * to_stride + r, square[j]);
      } else {
        for (int64_t j = c; j < c + W; ++j)
          for (int64_t i = r; i < r + W; ++i) to[j * to_stride + i] = i < rows ? from[i * from_stride + j] : 0;
      }
    }
  }
}

template void multiply_panel(const Panel<TC_REAL>&);
template void transpose(const TC_REAL*, int64_t, int64_t, int64_t, TC_REAL*, int64_t);

}  // namespace tc::kernels
