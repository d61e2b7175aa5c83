// Flash attention, for element type TC_REAL. A task takes a block of queries through the keys, a block at a time, and
// keeps a running maximum and sum for each query, so that the scores never leave the cache.
#include "matrix.h"

namespace tc {
namespace {

typedef TC_REAL Real;
typedef vec<Real> Reals;
constexpr int64_t WIDTH = PANEL<Real>;
constexpr int64_t KEYS = 256, SCORE_STRIDE = KEYS + 16, SCORE_ROWS = 24, MOST_QUERIES = 288;
constexpr Real HIDDEN = -__builtin_inf();

struct Work {
  const Args& args;
  const Attention<Real>& a;
  int64_t height, blocks;
};

// Turns the first `seen` of a row's `count` scores into weights, and rescales what the row has gathered so far.
void weigh(Real* scores, int64_t seen, int64_t count, Real& peak, Real& total, Real* gathered, int64_t width) {
  const int64_t end = round_up(count, W);
  for (int64_t j = seen; j < end; ++j) scores[j] = HIDDEN;
  auto greater = [](Reals x, Reals y) { return x > y ? x : y; };
  Reals even = splat<Reals>(peak), odd = even;
  int64_t j = 0;
  for (; j + W < end; j += 2 * W) even = greater(load(scores + j), even), odd = greater(load(scores + j + W), odd);
  if (j < end) even = greater(load(scores + j), even);
  const Real highest = across_lanes(greater(even, odd), greater)[0], shift = highest == HIDDEN ? 0 : highest;
  Reals sum = {};
  for (j = 0; j < end; j += W) {
    Reals weights = exp_of_nonpositive(load(scores + j) - shift);
    store(scores + j, weights);
    sum += weights;
  }
  if (highest != peak && total != 0) {
    Reals factor = exp_of_nonpositive(splat<Reals>(peak - shift));
    total *= factor[0];
    for (j = 0; j < width; j += W) store(gathered + j, load(gathered + j) * factor);
  }
  peak = highest;
  total += across_lanes(sum, add<Reals>)[0];
}

void work(const void* context, int64_t task, void* scratch) {
  const Work& w = *(const Work*)context;
  const Attention<Real>& a = w.a;
  // Later queries see more keys under a causal mask, so they go first.
  const int64_t batch = task / w.blocks, first = (w.blocks - 1 - task % w.blocks) * w.height;
  const int64_t rows = smaller(w.height, a.queries - first), depth = round_up(a.depth, W), width = round_up(a.width, WIDTH);
  const int64_t sizes[] = {rows * depth, rows * width, KEYS * depth, KEYS * width, WIDTH * depth, SCORE_ROWS * SCORE_STRIDE, rows, rows};
  int64_t needed = 0;
  for (int64_t size : sizes) needed += round_up(size, 16);
  Scratch memory(w.args.cpu, scratch, needed * sizeof(Real));
  if (!memory.data) return;
  Real* parts[8] = {(Real*)memory.data};
  for (int i = 1; i < 8; ++i) parts[i] = parts[i - 1] + round_up(sizes[i - 1], 16);
  auto [queries, gathered, keys, values, lying, scores, peaks, totals] = parts;

  a.fill_queries(w.args, {batch, 0, first, rows, 0, a.depth, queries, depth});
  for (int64_t i = 0; i < rows * depth; i += W) store(queries + i, load(queries + i) * a.scale);
  __builtin_memset(gathered, 0, rows * width * sizeof(Real));
  for (int64_t i = 0; i < rows; ++i) peaks[i] = HIDDEN, totals[i] = 0;

  const int64_t last_key = a.causal ? smaller(a.keys, first + rows) : a.keys;
  for (int64_t key = 0; key < last_key; key += KEYS) {
    const int64_t count = smaller(KEYS, last_key - key);
    for (int64_t j = 0; j < count; j += WIDTH) {
      a.fill_keys(w.args, {batch, 0, key + j, smaller(WIDTH, count - j), 0, a.depth, lying, depth});
      transpose_panel(lying, depth, smaller(WIDTH, count - j), a.depth, keys + j * depth);
    }
    for (int64_t e = 0; e < a.width; e += WIDTH) {
      if (a.width - e < WIDTH) __builtin_memset(values + e * KEYS, 0, count * WIDTH * sizeof(Real));
      a.fill_values(w.args, {batch, 0, key, count, e, smaller(WIDTH, a.width - e), values + e * KEYS, WIDTH});
    }
    for (int64_t i = 0; i < rows; i += SCORE_ROWS) {
      const int64_t height = smaller(SCORE_ROWS, rows - i);
      const int64_t visible = a.causal ? smaller(count, first + i + height - key) : count;
      if (visible <= 0) continue;
      for (int64_t j = 0; j < visible; j += WIDTH)
        multiply_panel<Real>(queries + i * depth, depth, keys + j * depth, scores + j, SCORE_STRIDE, height,
                             smaller(WIDTH, visible - j), a.depth, false, nullptr);
      if (a.add_bias) a.add_bias(w.args, {batch, 0, first + i, height, key, visible, scores, SCORE_STRIDE});
      for (int64_t r = i; r < i + height; ++r) {
        int64_t seen = a.causal ? larger(smaller(visible, first + r + 1 - key), 0) : visible;
        weigh(scores + (r - i) * SCORE_STRIDE, seen, visible, peaks[r], totals[r], gathered + r * width, a.width);
      }
      for (int64_t e = 0; e < a.width; e += WIDTH)
        multiply_panel<Real>(scores, SCORE_STRIDE, values + e * KEYS, gathered + i * width + e, width, height,
                             smaller(WIDTH, a.width - e), visible, true, nullptr);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    const Real factor = totals[i] == 0 ? 0 : 1 / totals[i];
    for (int64_t e = 0; e < a.width; e += W) store(gathered + i * width + e, load(gathered + i * width + e) * factor);
  }
  a.finish(w.args, {batch, 0, first, rows, 0, a.width, gathered, width});
}

}  // namespace

template <class T> void attend(const Args& args, const Attention<T>& a) {
  int64_t blocks = ceil_div(a.queries, MOST_QUERIES);
  while (args.cpu->threads > 1 && a.batches * blocks < 4 * args.cpu->threads && a.queries / blocks > 2 * SCORE_ROWS) ++blocks;
  const int64_t height = round_up(ceil_div(a.queries, blocks), 6);
  Work w{args, a, height, ceil_div(a.queries, height)};
  args.cpu->parallel(args.cpu, a.batches * w.blocks, work, &w);
}

template void attend(const Args&, const Attention<Real>&);

}  // namespace tc
