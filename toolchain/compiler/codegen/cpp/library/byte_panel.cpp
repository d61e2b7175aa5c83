// Products of 8-bit codes with one packed panel, with exact int32 sums.
//
// Four neighbours along the sum share a 32-bit word, in both operands. So product.cpp drives this as a product of
// words.
#include "bytes.h"
#include "tile.h"

namespace tc::kernels {
namespace {
namespace byte_panel {

template <Bytes Method>
constexpr int HEIGHT = Method == Bytes::kDot ? TILE_ROWS : 4;  // the other methods need registers for their steps

template <Bytes Method, int Rows>
TC_INLINE void add_word(vi32 (&sum)[Rows][VECTORS], TileRows& rows, const int32_t* b, int k) {
  vi32 column[VECTORS];
  TC_UNROLLED(v, VECTORS) column[v] = load(b + k * TC_PANEL + v * W);
  TC_UNROLLED(r, Rows) {
    const vi32 a = rows.word(r, 4 * k);
    TC_UNROLLED(v, VECTORS) add_bytes<Method == Bytes::kDot ? Method : Bytes::kWidened>(sum[r][v], a, column[v]);
  }
}

template <Bytes Method, int Rows>
TC_INLINE void add_two_words(vi32 (&sum)[Rows][VECTORS], TileRows& rows, const int32_t* b, int k) {
  if constexpr (Method == Bytes::kShort) {
    vi32 first[VECTORS], second[VECTORS];
    TC_UNROLLED(v, VECTORS) first[v] = load(b + k * TC_PANEL + v * W), second[v] = load(b + (k + 1) * TC_PANEL + v * W);
    TC_UNROLLED(r, Rows) {
      const vi32 a = rows.word(r, 4 * k), next = rows.word(r, 4 * k + 4);
      TC_UNROLLED(v, VECTORS) {
        const vi32 fours = add_halves(byte_pairs(a, first[v]), byte_pairs(next, second[v]));
        sum[r][v] = settled(sum[r][v] + half_pairs(fours, splat<vi32>(0x10001)));
      }
    }
  } else {
    add_word<Method>(sum, rows, b, k);
    add_word<Method>(sum, rows, b, k + 1);
  }
}

template <Bytes Method, int Rows>
void tile(const Tile<int32_t>& t) {
  vi32 sum[Rows][VECTORS];
  TC_UNROLLED(r, Rows) TC_UNROLLED(v, VECTORS) sum[r][v] = vi32{};
  TileRows rows(t.a, t.a_stride * sizeof(int32_t));
  const int32_t* b = (const int32_t*)t.b;
  int64_t words = t.depth;
  const int64_t further = t.prefetch_step;
  for (const char* upcoming = t.upcoming; words >= UNROLL; words -= UNROLL, upcoming += further) {
    prefetch_share<PREFETCH_LINES<int32_t, Rows>>(upcoming, further);
    TC_UNROLLED(k, UNROLL / 2) add_two_words<Method>(sum, rows, b, 2 * k);
    rows.advance(4 * UNROLL), b += UNROLL * TC_PANEL;
  }
  for (; words; --words, rows.advance(4), b += TC_PANEL) add_word<Method>(sum, rows, b, 0);
  int32_t* c = t.c;
  const int64_t c_stride = t.c_stride;
  if (t.accumulate) TC_UNROLLED(r, Rows) TC_UNROLLED(v, VECTORS) sum[r][v] += load(c + r * c_stride + v * W);
  TC_UNROLLED(r, Rows) {
    TC_UNROLLED(v, VECTORS) store(c + v * W, sum[r][v]);
    c += c_stride;
  }
}

template <Bytes Fallback>
void multiply(const Panel<int32_t>& p) {
  with_best_method<Fallback>([&](auto chosen) {
    constexpr Bytes METHOD = decltype(chosen)::method;
    static constexpr TileFunction<int32_t> by_height[] = {tile<METHOD, 1>,
                                                          tile<METHOD, 2>,
                                                          tile<METHOD, 3>,
                                                          tile<METHOD, 4>,
                                                          tile<METHOD, HEIGHT<METHOD> - 1>,
                                                          tile<METHOD, HEIGHT<METHOD>>};
    run_tiles<HEIGHT<METHOD>>(p, by_height);
  });
}

}  // namespace byte_panel
}  // namespace

#if TC_SHORT_SUMS
void multiply_short_sums(const Panel<int32_t>& panel, int32_t*) { byte_panel::multiply<Bytes::kShort>(panel); }
#else
void multiply_bytes(const Panel<int32_t>& panel, int32_t*) { byte_panel::multiply<Bytes::kWidened>(panel); }
#endif

}  // namespace tc::kernels
