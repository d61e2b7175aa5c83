// Flash attention, for element type TC_REAL. A task takes a block of queries through the keys, a block at a time, and
// keeps a running maximum and sum for each query, so that the scores never leave the cache. Keys that the causal mask
// or a bias of -inf hides from all of a panel's queries are skipped, if they end their block. Keys outside the ranges
// of all of a task's queries are not even read.
//
// Lanes run along the queries: scores are [key][query], so softmax needs no step across lanes. Only a few queries, as
// in decoding, would leave most lanes idle, and then lanes run along the keys.
#include "elementary.h"
#include "matrix.h"

namespace tc::kernels {
namespace {
namespace attention {

typedef TC_REAL Real;
typedef vec<Real> Reals;
constexpr int64_t WIDTH = PANEL<Real>;
constexpr int64_t KEYS = 192;  // a multiple of W and of the tile's rows
constexpr int64_t FEW_QUERIES = W / 4, MOST_QUERIES = 512;
constexpr Real HIDDEN = -__builtin_inf();

struct Work {
  const Args& args;
  const Attention<Real>& a;
  int64_t blocks;
};

TC_INLINE Reals greater(Reals x, Reals y) { return x > y ? x : y; }
TC_INLINE Reals or_zero(Reals peak) { return peak == HIDDEN ? Reals{} : peak; }
TC_INLINE Reals reciprocal(const Attention<Real>& a, Reals total) {
  return a.written_out ? 1 / total : total == 0 ? Reals{} : 1 / total;
}
TC_INLINE Reals biased(bool fills, Reals scores, Reals bias) {
  return !fills ? scores + bias : bias != 0 ? bias : scores;
}

Real statistic_of(const Attention<Real>& a, Real peak, Real total) {
  return a.statistic == Statistic::kMaximum ? peak : peak + (Real)__builtin_log(total);
}

void scale(Real* data, int64_t count, int64_t step, Reals factor) {
  for (int64_t i = 0; i < count; ++i) store(data + i * step, load(data + i * step) * factor);
}

// Scratch memory, cut into parts of these sizes.
template <int Count>
struct Parts {
  Real* at[Count];
  int64_t total = 0, starts[Count];
  Parts(const int64_t (&sizes)[Count]) {
    for (int i = 0; i < Count; ++i) starts[i] = total, total += round_up(sizes[i], 16);
  }
  auto& in(char* memory) {
    for (int i = 0; i < Count; ++i) at[i] = (Real*)memory + starts[i];
    return at;
  }
};

// The keys that any of these queries may see.
KeyRange keys_seen(const Work& w, int64_t batch, int64_t query, int64_t rows) {
  if (!w.a.key_range) return {0, w.a.keys};
  KeyRange all{w.a.keys, 0};
  for (int64_t i = 0; i < (w.a.same_bias ? 1 : rows); ++i) {
    const KeyRange own = w.a.key_range(w.args, batch, query + i);
    all = {smaller(all.first, own.first), larger(all.stop, own.stop)};
  }
  return all;
}

// Fills a block of keys or values. A block starts at a whole vector of keys, and those before `first` become zeros.
void fill_from(const Work& w, BlockFunction<Real> fill, int64_t first, Block<Real> block) {
  const int64_t skipped = larger(first - block.row, 0);
  __builtin_memset(block.data, 0, skipped * block.stride * sizeof(Real));
  block.row += skipped, block.rows -= skipped, block.data += skipped * block.stride;
  if (block.rows > 0) fill(w.args, block);
}

// Fills bias[rows][KEYS], or one row if all are the same, and returns the number of keys up to the last that is seen.
int64_t read_bias(const Work& w, int64_t batch, int64_t query, int64_t rows, int64_t key, int64_t count, Real* bias) {
  if (w.a.same_bias) rows = 1;
  w.a.fill_bias(w.args, {batch, 0, query, rows, key, count, bias, KEYS});
  if (w.a.written_out) return count;
  for (int64_t j = (count - 1) / W * W; j >= 0; j -= W) {
    auto seen = load(bias + j) != HIDDEN;
    for (int64_t i = 1; i < rows; ++i) seen |= load(bias + i * KEYS + j) != HIDDEN;
    for (int64_t l = smaller(W, count - j); l--;) {
      if (seen[l]) return j + l + 1;
    }
  }
  return 0;
}

// Turns one vector of queries' scores[count][WIDTH] into weights, and rescales what they have gathered so far.
void weigh(Real* scores, int64_t count, Real* peak, Real* total, Real* gathered, int64_t width) {
  const Reals before = load(peak);
  Reals highest[4] = {before, before, before, before};
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) TC_UNROLLED(i, 4) highest[i] = greater(load(scores + (j + i) * WIDTH), highest[i]);
  for (; j < count; ++j) highest[0] = greater(load(scores + j * WIDTH), highest[0]);
  const Reals now = greater(greater(highest[0], highest[1]), greater(highest[2], highest[3])), shift = or_zero(now);
  const Reals factor = exp_of_nonpositive(before - shift);
  Reals sum = {};
  _Pragma("GCC unroll 2") for (j = 0; j < count; ++j) {
    const Reals weights = exp_of_nonpositive(load(scores + j * WIDTH) - shift);
    store(scores + j * WIDTH, weights);
    sum += weights;
  }
  store(peak, now);
  store(total, load(total) * factor + sum);
  if (gathered) scale(gathered, width, WIDTH, factor);
}

void many_queries(const void* context, int64_t task, void* scratch) {
  const Work& w = *(const Work*)context;
  const Attention<Real>& a = w.a;
  const bool fills = a.bias_fills, gathers = a.statistic == Statistic::kNone;
  // Later queries see more keys under a causal mask, so they go first.
  const int64_t batch = task / w.blocks;
  const Share vectors(ceil_div(a.queries, W), w.blocks, w.blocks - 1 - task % w.blocks);
  const int64_t panels = ceil_div(vectors.count * W, WIDTH), depth = round_up(a.depth, W), width = round_up(a.width, W);
  Parts<9> parts({panels * depth * WIDTH, panels * width * WIDTH, panels * 2 * WIDTH, KEYS * depth, width * KEYS,
                  larger(KEYS, WIDTH) * larger(depth, width), KEYS * WIDTH, WIDTH * KEYS, panels});
  Scratch memory(w.args.cpu, scratch, parts.total * sizeof(Real));
  if (!memory.data) return;
  auto [all_queries, all_gathered, statistics, keys, values, lying, scores, bias, begun] = parts.in(memory.data);
  const auto queries_of = [&](int64_t panel, int64_t& first) {
    const Share own(vectors.count, panels, panel);
    first = (vectors.first + own.first) * W;
    return smaller(own.count * W, a.queries - first);
  };

  for (int64_t panel = 0, first; panel < panels; ++panel) {
    const int64_t rows = queries_of(panel, first);
    a.fill_queries(w.args, {batch, 0, first, rows, 0, a.depth, lying, depth});
    scale(lying, rows * depth / W, W, splat<Reals>(a.scale));
    transpose(lying, depth, rows, a.depth, all_queries + panel * depth * WIDTH, WIDTH);
    for (int64_t i = 0; i < WIDTH; ++i)
      statistics[2 * panel * WIDTH + i] = HIDDEN, statistics[(2 * panel + 1) * WIDTH + i] = 0;
    begun[panel] = false;
  }

  const int64_t last_query = (vectors.first + vectors.count) * W;
  const KeyRange range = keys_seen(w, batch, vectors.first * W, smaller(last_query, a.queries) - vectors.first * W);
  const int64_t last_key = a.causal ? smaller(range.stop, last_query) : range.stop;
  for (int64_t key = range.first / W * W; key < last_key; key += KEYS) {
    int64_t count = smaller(KEYS, last_key - key);
    if (a.fill_bias && a.same_bias) count = read_bias(w, batch, 0, 1, key, count, bias);
    bool filled = false;
    for (int64_t panel = 0, first; panel < panels; ++panel) {
      const int64_t rows = queries_of(panel, first);
      int64_t seen = a.causal ? smaller(count, round_up(first + rows, W) - key) : count;
      if (a.key_range && !a.same_bias) {
        const KeyRange own = keys_seen(w, batch, first, rows);
        seen = own.first < key + count ? smaller(seen, own.stop - key) : 0;
      }
      if (seen > 0 && a.fill_bias && !a.same_bias) seen = read_bias(w, batch, first, rows, key, seen, bias);
      if (seen <= 0) continue;
      if (!filled) {
        fill_from(w, a.fill_keys, range.first, {batch, 0, key, count, 0, a.depth, keys, depth});
        fill_from(w, a.fill_values, range.first, {batch, 0, key, count, 0, a.width, lying, width});
        transpose(lying, width, count, a.width, values, KEYS);
        filled = true;
      }
      Real *gathered = all_gathered + panel * width * WIDTH, *peaks = statistics + 2 * panel * WIDTH;
      multiply_panel<Real>({keys, depth, all_queries + panel * depth * WIDTH, scores, WIDTH, seen, rows, a.depth});
      if (a.modify_by_keys) a.modify_by_keys(w.args, {batch, 0, key, seen, first, rows, scores, WIDTH});
      for (int64_t i = 0; i < rows; i += W) {
        if (a.fill_bias && a.same_bias) {
          for (int64_t j = 0; j < seen; ++j)
            store(scores + j * WIDTH + i, biased(fills, load(scores + j * WIDTH + i), splat<Reals>(bias[j])));
        } else if (a.fill_bias) {
          transpose(bias + i * KEYS, KEYS, smaller(W, rows - i), seen, lying, W);
          for (int64_t j = 0; j < seen; ++j)
            store(scores + j * WIDTH + i, biased(fills, load(scores + j * WIDTH + i), load(lying + j * W)));
        }
        for (int64_t j = larger(first + i + 1 - key, 0); a.causal && j < seen; ++j) {
          const vbool earlier = first_lanes(smaller(key + j - first - i, W));
          store(scores + j * WIDTH + i, where(earlier, splat<Reals>(HIDDEN), load(scores + j * WIDTH + i)));
        }
        weigh(scores + i, seen, peaks + i, peaks + WIDTH + i, begun[panel] ? gathered + i : nullptr, a.width);
      }
      if (!gathers) continue;
      multiply_panel<Real>({values, KEYS, scores, gathered, WIDTH, a.width, rows, seen, begun[panel] != 0});
      begun[panel] = true;
    }
  }

  for (int64_t panel = 0, first; panel < panels; ++panel) {
    const int64_t rows = queries_of(panel, first);
    Real* gathered = all_gathered + panel * width * WIDTH;
    if (!begun[panel]) __builtin_memset(gathered, 0, width * WIDTH * sizeof(Real));
    for (int64_t i = 0; i < rows; i += W)
      scale(gathered + i, a.width, WIDTH, reciprocal(a, load(statistics + (2 * panel + 1) * WIDTH + i)));
    for (int64_t i = 0; !gathers && i < rows; ++i)
      gathered[i] = statistic_of(a, statistics[2 * panel * WIDTH + i], statistics[(2 * panel + 1) * WIDTH + i]);
    transpose(gathered, WIDTH, a.width, rows, lying, width);
    a.finish(w.args, {batch, 0, first, rows, 0, a.width, lying, width});
  }
}

// Lane l of the result is the sum of the lanes of vector l.
template <int Distance>
TC_INLINE Reals sum_each(Reals* vectors) {
  TC_UNROLLED(i, Distance) {
    trade_lanes<Distance>(vectors[i], vectors[i + Distance]);
    vectors[i] += vectors[i + Distance];
  }
  if constexpr (Distance > 1) return sum_each<Distance / 2>(vectors);
  return vectors[0];
}

// The products of a query with W keys.
Reals score_keys(const Real* query, const Real* keys, int64_t depth, int64_t stride) {
  Reals sums[W] = {};
  for (int64_t d = 0; d < depth; d += W) {
    const vbool real = first_lanes(smaller(depth - d, W));
    const Reals part = where(real, load(query + d), Reals{});
    TC_UNROLLED(j, W) sums[j] += part * where(real, load(keys + j * stride + d), Reals{});
  }
  return sum_each<W / 2>(sums);
}

// Adds the weighted sum of `count` values to a query's, for a few vectors of their width.
template <int Vectors>
void gather(const Real* weights, int64_t count, const Real* values, int64_t stride, Real* gathered) {
  Reals sums[Vectors] = {};
  for (int64_t j = 0; j < count; ++j) TC_UNROLLED(v, Vectors) sums[v] += weights[j] * load(values + j * stride + v * W);
  TC_UNROLLED(v, Vectors) store(gathered + v * W, load(gathered + v * W) + sums[v]);
}

void few_queries(const void* context, int64_t batch, void* scratch) {
  const Work& w = *(const Work*)context;
  const Attention<Real>& a = w.a;
  const int64_t rows = a.queries, depth = round_up(a.depth, W), width = round_up(a.width, W);
  Parts<6> parts({rows * depth, rows * width, KEYS * larger(depth, width), rows * KEYS, rows * KEYS, 2 * rows});
  Scratch memory(w.args.cpu, scratch, parts.total * sizeof(Real));
  if (!memory.data) return;
  auto [queries, gathered, operand, scores, bias, statistics] = parts.in(memory.data);
  a.fill_queries(w.args, {batch, 0, 0, rows, 0, a.depth, queries, depth});
  scale(queries, rows * depth / W, W, splat<Reals>(a.scale));
  __builtin_memset(gathered, 0, rows * width * sizeof(Real));
  for (int64_t i = 0; i < rows; ++i) statistics[i] = HIDDEN, statistics[rows + i] = 0;

  const KeyRange range = keys_seen(w, batch, 0, rows);
  const int64_t last_key = a.causal ? smaller(range.stop, W) : range.stop;
  for (int64_t key = range.first / W * W; key < last_key; key += KEYS) {
    int64_t count = smaller(KEYS, last_key - key);
    if (a.fill_bias) count = read_bias(w, batch, 0, rows, key, count, bias);
    if (a.causal) count = smaller(count, rows);
    if (count == 0) continue;
    fill_from(w, a.fill_keys, range.first, {batch, 0, key, count, 0, a.depth, operand, depth});
    for (int64_t i = 0; i < rows; ++i) {
      Real *row = scores + i * KEYS, &peak = statistics[i], &total = statistics[rows + i];
      const int64_t seen = a.causal ? smaller(count, i + 1) : count;
      Reals highest = splat<Reals>(peak), sum = {};
      for (int64_t j = 0; j < count; j += W)
        store(row + j, score_keys(queries + i * depth, operand + j * depth, a.depth, depth));
      if (a.modify_by_queries) a.modify_by_queries(w.args, {batch, 0, i, 1, key, count, row, KEYS});
      for (int64_t j = 0; j < count; j += W) {
        Reals some = load(row + j);
        if (a.fill_bias) some = biased(a.bias_fills, some, load(bias + (a.same_bias ? 0 : i * KEYS) + j));
        some = where(first_lanes(seen - j), some, splat<Reals>(HIDDEN));
        store(row + j, some);
        highest = greater(some, highest);
      }
      highest = across_lanes(highest, greater);
      const Reals shift = or_zero(highest), factor = exp_of_nonpositive(peak - shift);
      for (int64_t j = 0; j < count; j += W) {
        store(row + j, exp_of_nonpositive(load(row + j) - shift));
        sum += load(row + j);
      }
      peak = highest[0];
      total = total * factor[0] + across_lanes(sum, add<Reals>)[0];
      scale(gathered + i * width, width / W, W, factor);
    }
    fill_from(w, a.fill_values, range.first, {batch, 0, key, count, 0, a.width, operand, width});
    for (int64_t i = 0; i < rows; ++i) {
      int64_t e = 0;
      for (; e + 4 * W <= width; e += 4 * W)
        gather<4>(scores + i * KEYS, count, operand + e, width, gathered + i * width + e);
      for (; e < width; e += W) gather<1>(scores + i * KEYS, count, operand + e, width, gathered + i * width + e);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    scale(gathered + i * width, width / W, W, reciprocal(a, splat<Reals>(statistics[rows + i])));
    if (a.statistic != Statistic::kNone) gathered[i * width] = statistic_of(a, statistics[i], statistics[rows + i]);
  }
  a.finish(w.args, {batch, 0, 0, rows, 0, a.width, gathered, width});
}

// How many blocks of queries keep the threads busiest. Each block copies the keys and values, which costs about as much
// as another vector of queries.
int64_t query_blocks(const Attention<Real>& a, int64_t threads) {
  const int64_t vectors = ceil_div(a.queries, W), fewest = ceil_div(a.queries, MOST_QUERIES);
  const auto cost = [&](int64_t blocks) {
    return ceil_div(a.batches * blocks, threads) * (ceil_div(vectors, blocks) + 1);
  };
  int64_t best = fewest;
  for (int64_t blocks = fewest + 1; blocks <= smaller(vectors, fewest + threads - 1); ++blocks) {
    if (cost(blocks) < cost(best)) best = blocks;
  }
  return best;
}

}  // namespace attention
}  // namespace

template <class T>
void attend(const Args& args, const Attention<T>& a) {
  using namespace attention;
  const bool few = a.queries <= FEW_QUERIES;
  const attention::Work w{args, a, few ? 1 : query_blocks(a, args.cpu->threads)};
  args.cpu->parallel(args.cpu, a.batches * w.blocks, few ? few_queries : many_queries, &w);
}

template void attend(const Args&, const Attention<TC_REAL>&);

}  // namespace tc::kernels
