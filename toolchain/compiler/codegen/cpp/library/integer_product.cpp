// Products of int8 matrices, with exact int32 sums.
//
// Neighbours along the sum share a 32-bit word, which one instruction multiplies and adds up: four bytes with VNNI, and
// otherwise two 16-bit halves on x86. VNNI takes one operand as unsigned, so 128 is added to the left one. A further
// row that stands for zeros shows what that adds to each column.
#include "matrix.h"

namespace tc::kernels {
namespace {
namespace integer_product {

constexpr int VECTORS = TC_PANEL / W, WIDTH = TC_PANEL;
constexpr int64_t WORDS = 128, MOST_ROWS = 287;  // WORDS of the sum are multiplied at a time
#if defined(__x86_64__) && defined(__AVX2__)
constexpr int PLAIN_PACKING = 2;
#else
constexpr int PLAIN_PACKING = 1;
#endif

template <int Packing>
TC_INLINE void multiply_add(vi32& sum, vi32 a, vi32 b) {
  if constexpr (Packing == 1) sum += a * b;
#ifdef __x86_64__
  if constexpr (Packing == 4) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  if constexpr (Packing == 2) {
    vi32 pairs;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
    sum += pairs;
  }
#endif
}

// sums[TILE_ROWS][STRIP] += a[TILE_ROWS][stride] b[words][STRIP], in WIDTH columns.
template <int Packing>
void tile(const int32_t* a, int64_t stride, const int32_t* b, int64_t words, int32_t* sums) {
  vi32 sum[TILE_ROWS][VECTORS];
  TC_UNROLLED(r, TILE_ROWS) TC_UNROLLED(v, VECTORS) sum[r][v] = load(sums + r * STRIP + v * W);
  for (int64_t k = 0; k < words; ++k) {
    vi32 column[VECTORS];
    TC_UNROLLED(v, VECTORS) column[v] = load(b + k * STRIP + v * W);
    TC_UNROLLED(r, TILE_ROWS) {
      const vi32 x = splat<vi32>(a[r * stride + k]);
      TC_UNROLLED(v, VECTORS) multiply_add<Packing>(sum[r][v], x, column[v]);
    }
  }
  TC_UNROLLED(r, TILE_ROWS) TC_UNROLLED(v, VECTORS) store(sums + r * STRIP + v * W, sum[r][v]);
}

// Narrows a row of `count` elements into words, with zeros up to a whole vector of elements.
template <int Packing>
void pack_row(const int32_t* row, int64_t count, int32_t shift, int32_t* words) {
  for (int64_t k = 0; k < count; k += W) {
    const vi32 x = (load(row + k) + shift) & first_lanes(smaller(count - k, W));
    if constexpr (Packing == 4) store((int8_t*)words + k, convert<vi8>(x));
    if constexpr (Packing == 2) store((int16_t*)words + k, convert<vi16>(x));
    if constexpr (Packing == 1) store(words + k, x);
  }
}

// Fills panel[words][STRIP] with `count` steps of the right operand, from step `first` on.
template <int Packing>
void pack_panel(const Args& args, const Weights<int32_t>& b, Block<int32_t> strip, int64_t first, int64_t count,
                int32_t* row, int32_t* lying, int32_t* panel) {
  const int64_t words = ceil_div(count, Packing);
  if (b.transposed) {
    for (int64_t j = 0; j < strip.columns; ++j) {
      b.fill(args, {strip.batch, 0, strip.column + j, 1, first, count, row, 0});
      pack_row<Packing>(row, count, 0, lying + j * WORDS);
    }
    return transpose((const float*)lying, WORDS, strip.columns, words, (float*)panel, STRIP);
  }
  constexpr int BITS = 32 / Packing;
  for (int64_t k = 0; k < words; ++k) {
    const int64_t rows = smaller(Packing, count - k * Packing);
    b.fill(args, {strip.batch, 0, first + k * Packing, rows, strip.column, strip.columns, lying, STRIP});
    for (int64_t j = 0; j < strip.columns; j += W) {
      vu32 word = {};
      TC_UNROLLED(i, Packing) {
        if (i < rows) word |= bits<vu32>(load(lying + i * STRIP + j)) << (32 - BITS) >> (32 - BITS) << BITS * i;
      }
      store(panel + k * STRIP + j, bits<vi32>(word));
    }
  }
}

template <int Packing>
void run(const Args& args, const Product<int32_t>& p) {
  constexpr int64_t STEPS = WORDS * Packing, SHIFT = Packing == 4 ? 128 : 0;
  const int64_t stride = round_up(ceil_div(p.depth, Packing), W) + W, strips = ceil_div(p.columns, STRIP);
  const int64_t most = larger(smaller(MOST_ROWS, TC_SCRATCH_BYTES / 8 / stride), TILE_ROWS - 1);
  const int64_t blocks = ceil_div(p.rows, most), height = round_up(ceil_div(p.rows, blocks) + 1, TILE_ROWS);
  const int64_t units = p.batches * blocks * strips;
  for_each_unit(args.cpu, units, double(height) * STRIP * p.depth / 8, [&](int64_t unit, void* scratch) {
    Scratch memory(args.cpu, scratch, (height * (2 * STRIP + stride) + 2 * WORDS * STRIP + STEPS) * sizeof(int32_t));
    if (!memory.data) return;
    int32_t *sums = (int32_t*)memory.data, *panel = sums + 2 * height * STRIP, *lying = panel + WORDS * STRIP;
    int32_t *row = lying + WORDS * STRIP, *left = row + STEPS;
    const int64_t block = unit / strips, column = unit % strips * STRIP;
    const Share rows(p.rows, blocks, block % blocks);
    const Block<int32_t> strip{block / blocks, 0,      rows.first,
                               rows.count,     column, smaller(STRIP, p.columns - column),
                               sums,           STRIP,  sums + height * STRIP};
    for (int64_t i = 0; i <= rows.count && !memory.holds(block); ++i) {
      for (int64_t k = 0; k < p.depth; k += STEPS) {
        const int64_t count = smaller(STEPS, p.depth - k);
        if (i < rows.count)
          p.fill_left(args, {strip.batch, 0, rows.first + i, 1, k, count, row, 0});
        else
          __builtin_memset(row, 0, STEPS * sizeof *row);
        pack_row<Packing>(row, count, SHIFT, left + i * stride + k / Packing);
      }
    }
    memory.hold(block);
    for (int which = 0; which < p.products; ++which) {
      int32_t* own = which ? strip.second : strip.data;
      __builtin_memset(own, 0, height * STRIP * sizeof *own);
      for (int64_t k = 0; k < p.depth; k += STEPS) {
        const int64_t count = smaller(STEPS, p.depth - k);
        pack_panel<Packing>(args, p.right[which], strip, k, count, row, lying, panel);
        for (int64_t j = 0; j < strip.columns; j += WIDTH) {
          for (int64_t i = 0; i <= rows.count; i += TILE_ROWS) {
            tile<Packing>(left + i * stride + k / Packing, stride, panel + j, ceil_div(count, Packing),
                          own + i * STRIP + j);
          }
        }
      }
      for (int64_t at = 0; SHIFT && at < rows.count * STRIP; at += W) {
        store(own + at, load(own + at) - load(own + rows.count * STRIP + at % STRIP));
      }
    }
    p.finish(args, strip);
  });
}

}  // namespace integer_product
}  // namespace

void multiply_integers(const Args& args, const Product<int32_t>& product) {
#if TC_LANES == 16
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vnni")) return integer_product::run<4>(args, product);
#endif
  integer_product::run<integer_product::PLAIN_PACKING>(args, product);
}

}  // namespace tc::kernels
