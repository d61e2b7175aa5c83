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

template <int Rows>
TC_INLINE void store_sums(vi32 (&sum)[Rows][VECTORS], int32_t* c, int64_t stride, bool accumulate) {
  if (accumulate) TC_UNROLLED(r, Rows) TC_UNROLLED(v, VECTORS) sum[r][v] += load(c + r * stride + v * W);
  TC_UNROLLED(r, Rows) {
    TC_UNROLLED(v, VECTORS) store(c + v * W, sum[r][v]);
    c += stride;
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
  store_sums(sum, t.c, t.c_stride, t.accumulate);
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

#if defined(TC_X86_BYTES) && !TC_SHORT_SUMS
// Of weights that were rounded elsewhere, few neighbours are so large together that their 16-bit sum could saturate.
// A word that has such a pair is multiplied twice, once for its even bytes and once for its odd ones.
constexpr int PAIR_ROWS = 5, FEWEST_SHARING_ROWS = 16;

struct SafePanel {
  const int32_t* words;   // [count][TC_PANEL]
  const uint32_t* steps;  // for each: where its word of the left operand is, in bytes along a row
  int64_t count;
};

SafePanel without_saturation(const int32_t* panel, int64_t depth, int32_t* words, uint32_t* steps) {
  int64_t count = 0;
  for (int64_t k = 0; k < depth; ++k, panel += TC_PANEL) {
    Halves saturated = {};
    TC_UNROLLED(v, VECTORS) {
      const Halves worst = bits<Halves>(byte_pairs(splat<vi32>(-1), load(panel + v * W)));
      saturated |= (worst > 32766) | (worst < -32767);
    }
    const bool is_split = any_lane(bits<vi32>(saturated) != 0);
    const vi32 first = splat<vi32>(is_split ? 0x00ff00ff : -1);
    TC_UNROLLED(v, VECTORS) {
      store(words + count * TC_PANEL + v * W, load(panel + v * W) & first);
      store(words + (count + 1) * TC_PANEL + v * W, load(panel + v * W) & ~first);
    }
    steps[count] = steps[count + 1] = 4 * k;
    count += 1 + is_split;
  }
  return {words, steps, count};
}

template <int Rows>
void pair_tile(const Panel<int32_t>& p, const SafePanel& safe, int64_t first, const char* upcoming, int64_t further) {
  vi32 sum[Rows][VECTORS];
  TC_UNROLLED(r, Rows) TC_UNROLLED(v, VECTORS) sum[r][v] = vi32{};
  const TileRows start(p.a + first * p.a_stride, p.a_stride * sizeof(int32_t));
  const int32_t* b = safe.words;
  for (const uint32_t *step = safe.steps, *end = step + safe.count; step < end; ++step, b += TC_PANEL) {
    __builtin_prefetch(upcoming += further, 0, 2);
    TileRows rows = start;
    rows.advance(*step);
    vi32 column[VECTORS];
    TC_UNROLLED(v, VECTORS) column[v] = load(b + v * W);
    TC_UNROLLED(r, Rows) {
      const vi32 a = rows.word(r, 0);
      TC_UNROLLED(v, VECTORS)
      sum[r][v] = settled(sum[r][v] + half_pairs(byte_pairs(a, column[v]), splat<vi32>(0x10001)));
    }
  }
  store_sums(sum, p.c + first * p.c_stride, p.c_stride, p.accumulate);
}

void multiply_by_pairs(const Panel<int32_t>& p, int32_t* room) {
  uint32_t steps[2 * p.depth];
  const SafePanel safe = without_saturation((const int32_t*)p.b, p.depth, room, steps);
  if (5 * safe.count > 7 * p.depth) return multiply<Bytes::kWidened>(p);  // which is then the faster way
  const int64_t further = ceil_div(p.upcoming_bytes, ceil_div(p.rows, PAIR_ROWS) * safe.count);
  for_each_tile<PAIR_ROWS>(p, p.finish, [&](int64_t number, int64_t first, int64_t height) {
    const char* const upcoming = (const char*)p.upcoming + number * further * safe.count;
    // With so many rows, no tile is lower.
    (height == PAIR_ROWS ? pair_tile<PAIR_ROWS> : pair_tile<PAIR_ROWS - 1>)(p, safe, first, upcoming, further);
  });
}
#endif

}  // namespace byte_panel
}  // namespace

#if TC_SHORT_SUMS
void multiply_short_sums(const Panel<int32_t>& panel, int32_t*) { byte_panel::multiply<Bytes::kShort>(panel); }
#else
void multiply_bytes(const Panel<int32_t>& panel, [[maybe_unused]] int32_t* room) {
#ifdef TC_X86_BYTES
  if (!has_dot() && panel.rows >= byte_panel::FEWEST_SHARING_ROWS) return byte_panel::multiply_by_pairs(panel, room);
#endif
  byte_panel::multiply<Bytes::kWidened>(panel);
}
#endif

}  // namespace tc::kernels
