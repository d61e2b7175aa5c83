// Matrix products and convolutions, for element type TC_REAL.
//
// A unit of work is a block of rows times a strip of columns. The block of the left operand stays in the second-level
// cache while panels of the right one stream past in memory order, each prefetched during the one before. The strip of
// sums is still in the first-level cache when the epilogue reads it.
#include "matrix.h"

namespace tc {
namespace {

typedef TC_REAL Real;
constexpr int64_t WIDTH = PANEL<Real>;
constexpr int64_t STRIP = WIDTH < 32 ? 32 : WIDTH;
constexpr int64_t DEPTH = TC_DEPTH;  // of the part of a panel that stays in the first-level cache
constexpr int64_t BLOCK_BYTES = 256 << 10, FEWEST_ROWS = 72, MOST_ROWS = 144;

struct Work {
  const Args& args;
  const Product<Real>& p;
  int64_t height, blocks;
  int64_t whole, slices;  // the units after the first `whole` are cut into slices of rows, so that no worker idles
  mutable Units units;
};

struct Left {
  const Real* data;
  int64_t stride, batch, row, rows;
};

void packed_panel(const Left& a, const Real* b, int64_t depth, int64_t columns, Real* sums, const Real* next_panel) {
  int64_t part = round_up(ceil_div(depth, ceil_div(depth, DEPTH)), 4);
  for (int64_t k = 0; k < depth; k += part) {
    const Real* upcoming = k + part < depth ? b + (k + part) * WIDTH : next_panel;
    multiply_panel(a.data + k, a.stride, b + k * WIDTH, sums, STRIP, a.rows, columns, smaller(part, depth - k), k > 0, upcoming);
  }
}

void filled_panel(const Work& w, const Left& a, const Weights<Real>& b, int64_t column, int64_t columns, Real* sums, Real* panel) {
  Real* lying = panel + (DEPTH + W) * WIDTH;
  for (int64_t tap = 0; tap < w.p.taps; ++tap) {
    for (int64_t k = 0; k < w.p.depth; k += DEPTH) {
      int64_t depth = smaller(DEPTH, w.p.depth - k);
      if (b.transposed) {
        b.fill(w.args, {a.batch, tap, column, columns, k, depth, lying, DEPTH + W});
        transpose_panel(lying, DEPTH + W, columns, depth, panel);
      } else {
        if (columns < WIDTH) __builtin_memset(panel, 0, depth * WIDTH * sizeof(Real));
        b.fill(w.args, {a.batch, tap, k, depth, column, columns, panel, WIDTH});
      }
      multiply_panel<Real>(a.data + tap * w.p.depth + k, a.stride, panel, sums, STRIP, a.rows, columns, depth, tap || k, nullptr);
    }
  }
}

void work(const void* context, int64_t, void* scratch) {
  const Work& w = *(const Work*)context;
  const Product<Real>& p = w.p;
  const int64_t depth = p.taps * p.depth, stride = round_up(depth + W, 16);
  const int64_t sums_size = MOST_ROWS * STRIP, panel_size = 2 * (DEPTH + W) * WIDTH;
  Scratch memory(w.args.cpu, scratch, (2 * sums_size + panel_size + (p.left ? 0 : w.height * stride)) * sizeof(Real));
  if (!memory.data) return;
  Real *sums = (Real*)memory.data, *panel = sums + 2 * sums_size, *filled = panel + panel_size;

  Left held{nullptr, 0, -1};
  for (int64_t claimed, last; w.units.claim(claimed, last);) {
    for (; claimed < last; ++claimed) {
      const int64_t cut = claimed - w.whole, unit = cut < 0 ? claimed : w.whole + cut / w.slices;
      const int64_t block = unit / w.units.per_block, batch = block / w.blocks, row = block % w.blocks * w.height;
      const int64_t column = unit % w.units.per_block * STRIP, columns = smaller(STRIP, p.columns - column);
      if (batch != held.batch || row != held.row) {
        held = {filled, stride, batch, row, smaller(w.height, p.rows - row)};
        if (p.left) held.data = p.left(w.args, batch) + row * p.left_stride, held.stride = p.left_stride;
        for (int64_t tap = 0; !p.left && tap < p.taps; ++tap)
          p.fill_left(w.args, {batch, tap, row, held.rows, 0, p.depth, filled + tap * p.depth, stride});
      }
      const int64_t from = cut < 0 ? 0 : held.rows * (cut % w.slices) / w.slices;
      const int64_t to = cut < 0 ? held.rows : held.rows * (cut % w.slices + 1) / w.slices;
      const Left a{held.data + from * held.stride, held.stride, batch, row + from, to - from};
      if (a.rows == 0) continue;
      if (depth == 0) __builtin_memset(sums, 0, 2 * sums_size * sizeof(Real));
      for (int64_t at = column; depth && at < column + columns; at += WIDTH) {
        for (int which = 0; which < p.products; ++which) {
          const Weights<Real>&b = p.right[which], &following = p.right[(which + 1) % p.products];
          Real* into = sums + which * sums_size + (at - column);
          int64_t width = smaller(WIDTH, p.columns - at), next = which + 1 < p.products ? at : at + WIDTH;
          if (!b.packed) {
            filled_panel(w, a, b, at, width, into, panel);
            continue;
          }
          const Real* next_panel = following.packed ? following.packed(w.args, a.batch) + (next < p.columns ? next : 0) * depth : nullptr;
          packed_panel(a, b.packed(w.args, a.batch) + at * depth, depth, width, into, next_panel);
        }
      }
      p.finish(w.args, {a.batch, 0, a.row, a.rows, column, columns, sums, STRIP, sums + sums_size});
    }
  }
}

}  // namespace

template <class T> void multiply(const Args& args, const Product<T>& p) {
  const int64_t depth = larger(p.taps * p.depth, 1), strips = ceil_div(p.columns, STRIP);
  const double operations = double(p.batches) * larger(p.rows, 4) * p.columns * depth * p.products;
  const int64_t workers = operations < 1.5e5 * args.cpu->threads ? larger(int64_t(operations / 1.5e5), 1) : args.cpu->threads;
  int64_t height = smaller(larger(BLOCK_BYTES / (depth * int64_t(sizeof(T))), FEWEST_ROWS), MOST_ROWS);
  if (p.rows <= MOST_ROWS) height = p.rows;  // the weights then pass only once
  if (!p.left) height = smaller(height, larger(TC_SCRATCH_BYTES / 2 / (depth * int64_t(sizeof(T))), 6));
  while (height > 24 && p.batches * ceil_div(p.rows, height) * strips < 4 * workers && workers > 1) height = ceil_div(height, 2);
  height = smaller(round_up(ceil_div(p.rows, ceil_div(p.rows, height)), 6), p.rows);
  const int64_t blocks = ceil_div(p.rows, height);
  const int64_t units = p.batches * blocks * strips, odd = units % workers;
  const int64_t slices = odd ? larger(smaller(workers / odd, height / 6), 1) : 1;
  Work w{args, p, height, blocks, units - odd, slices, Units(units - odd + odd * slices, strips, workers)};
  args.cpu->parallel(args.cpu, w.units.workers, work, &w);
}

template void multiply(const Args&, const Product<Real>&);

}  // namespace tc
