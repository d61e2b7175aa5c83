// 3x3 convolutions of stride 1 by Winograd's minimal filtering: a 4x4 tile of outputs takes 36 products for each pair
// of channels, not 144. The evaluation points 0, +-5/8, +-3/2 and infinity keep the rounding error near that of the
// direct sum. Weights are transformed as they stream past, so they are stored once and in the usual panels.
//
// The method would spread an infinity or NaN over its whole tile. If one appears, the direct product runs instead.
#include "matrix.h"

namespace tc::kernels {
namespace {
namespace winograd {

constexpr int64_t WIDTH = PANEL<float>;
constexpr int64_t CHANNELS = 32;  // transformed at a time
constexpr int64_t MOST_TILES = 30;
constexpr int64_t PAD = 16;  // keeps the 36 planes out of each other's cache sets
constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;

struct Six {
  vf32 at[6];
};

TC_INLINE Six spread_input(const Six& in) {
  const vf32* d = in.at;
  vf32 even_a = d[4] - BB * d[2], odd_a = d[3] - BB * d[1], even_b = d[4] - AA * d[2], odd_b = d[3] - AA * d[1];
  return {{AA * BB * d[0] - (AA + BB) * d[2] + d[4], even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b,
           even_b - B * odd_b, AA * BB * d[1] - (AA + BB) * d[3] + d[5]}};
}

TC_INLINE Six spread_weights(vf32 g0, vf32 g1, vf32 g2) {
  vf32 even_a = g0 + AA * g2, even_b = g0 + BB * g2;
  return {{g0, even_a + A * g1, even_a - A * g1, even_b + B * g1, even_b - B * g1, g2}};
}

// Gives four outputs. The interpolation's denominators are here, where they are applied least often.
TC_INLINE Six gather_outputs(const Six& in) {
  constexpr float ZERO = 1 / (double(AA) * BB), ON_A = 1 / (2.0 * AA * (AA - BB)), ON_B = 1 / (2.0 * BB * (BB - AA));
  const vf32* m = in.at;
  vf32 sum_a = ON_A * (m[1] + m[2]), gap_a = ON_A * A * (m[1] - m[2]);
  vf32 sum_b = ON_B * (m[3] + m[4]), gap_b = ON_B * B * (m[3] - m[4]);
  return {{ZERO * m[0] + sum_a + sum_b, gap_a + gap_b, AA * sum_a + BB * sum_b, AA * gap_a + BB * gap_b + m[5]}};
}

struct Work {
  const Args& args;
  const Product<float>& p;
  int64_t height, width, down, across, tiles, blocks, panels;
  mutable bool spoilt;
};

// Tiles that lie side by side in one image.
struct Run {
  int64_t image, y, x, count;
};

Run run_at(const Work& w, int64_t tile, int64_t end) {
  int64_t line = tile / w.across, place = tile % w.across;
  return {line / w.down, line % w.down * 4, place * 4, smaller(end - tile, w.across - place)};
}

// Reads `count` pixels from (y, x) of the padded input. A pixel past the last output is reached through a later tap.
void read_line(const Work& w, int64_t batch, int64_t image, int64_t y, int64_t x, int64_t count, float* line) {
  const int64_t depth = w.p.depth, h = smaller(y, w.height - 1), row = (image * w.height + h) * w.width;
  const int64_t plain = y - h > 2 ? 0 : smaller(count, w.width - x);
  if (plain) w.p.fill_left(w.args, {batch, (y - h) * 3, row + x, plain, 0, depth, line, depth});
  for (int64_t i = plain; i < count; ++i) {
    int64_t beyond = x + i - (w.width - 1);
    if (y - h > 2 || beyond > 2) __builtin_memset(line + i * depth, 0, depth * sizeof(float));
    else w.p.fill_left(w.args, {batch, (y - h) * 3 + beyond, row + w.width - 1, 1, 0, depth, line + i * depth, depth});
  }
}

// `to` is [channels / CHANNELS][36][plane], so that the products read it from start to end.
void transform_input(const float* patch, int64_t line, int64_t depth, float* to, int64_t plane) {
  for (int64_t c = 0; c < depth; c += W) {
    float* out = to + c / CHANNELS * 36 * plane + c % CHANNELS;
    Six columns[6];
    for (int j = 0; j < 6; ++j) {
      Six d;
      TC_UNROLLED(i, 6) d.at[i] = load(patch + i * line + j * depth + c);
      columns[j] = spread_input(d);
    }
    for (int i = 0; i < 6; ++i) {
      Six d;
      TC_UNROLLED(j, 6) d.at[j] = columns[j].at[i];
      d = spread_input(d);
      TC_UNROLLED(j, 6) store(out + (i * 6 + j) * plane, d.at[j]);
    }
  }
}

constexpr int64_t WEIGHT_PLANE = CHANNELS * WIDTH + PAD;

// One row of the 6x6 at a time, so that the six planes are still in the first-level cache when they are multiplied.
template <int Row> void transform_weights(const float* from, int64_t tap, int64_t count, float* to) {
  const int64_t plane = WEIGHT_PLANE;
  for (int64_t k = 0; k < count; k += W) {
    vf32 g[3];
    TC_UNROLLED(j, 3) g[j] = spread_weights(load(from + j * tap + k), load(from + (3 + j) * tap + k), load(from + (6 + j) * tap + k)).at[Row];
    Six u = spread_weights(g[0], g[1], g[2]);
    TC_UNROLLED(j, 6) store(to + j * plane + k, u.at[j]);
  }
}
constexpr decltype(&transform_weights<0>) WEIGHT_ROWS[] = {transform_weights<0>, transform_weights<1>, transform_weights<2>,
                                                           transform_weights<3>, transform_weights<4>, transform_weights<5>};

// Returns zeros if every output is finite.
vf32 transform_output(const float* from, int64_t plane, int64_t columns, float* to, int64_t line) {
  vf32 poison = {};
  for (int64_t c = 0; c < columns; c += W) {
    Six parts[6];
    for (int j = 0; j < 6; ++j) {
      Six m;
      TC_UNROLLED(i, 6) m.at[i] = load(from + (i * 6 + j) * plane + c);
      parts[j] = gather_outputs(m);
    }
    for (int i = 0; i < 4; ++i) {
      Six m;
      TC_UNROLLED(j, 6) m.at[j] = parts[j].at[i];
      m = gather_outputs(m);
      TC_UNROLLED(j, 4) store(to + i * line + j * WIDTH + c, m.at[j]);
      poison += (m.at[0] + m.at[1] + m.at[2] + m.at[3]) * 0.0f;
    }
  }
  return poison;
}

void work(const void* context, int64_t task, void* scratch) {
  const Work& w = *(const Work*)context;
  const Product<float>& p = w.p;
  const int64_t block = task / w.panels, batch = block / w.blocks, column = task % w.panels * WIDTH;
  const int64_t depth = p.depth, columns = smaller(WIDTH, p.columns - column), most = ceil_div(w.tiles, w.blocks);
  const Share tiles(w.tiles, w.blocks, block % w.blocks);
  const int64_t first = tiles.first, end = first + tiles.count;
  const int64_t input_plane = most * CHANNELS + PAD, sum_plane = most * WIDTH + PAD, input_size = ceil_div(depth, CHANNELS) * 36 * input_plane;
  const int64_t line = (4 * smaller(most, w.across) + 2) * larger(depth, WIDTH) + PAD;
  Scratch memory(w.args.cpu, scratch, (input_size + 36 * sum_plane + 6 * (WEIGHT_PLANE + line)) * sizeof(float));
  if (!memory.data) return;
  float *inputs = (float*)memory.data, *sums = inputs + input_size;
  float *weights = sums + 36 * sum_plane, *lines = weights + 6 * WEIGHT_PLANE;

  for (int64_t tile = first; tile < end && !memory.holds(block);) {
    const Run run = run_at(w, tile, end);
    for (int i = 0; i < 6; ++i) read_line(w, batch, run.image, run.y + i, run.x, 4 * run.count + 2, lines + i * line);
    for (int64_t t = 0; t < run.count; ++t, ++tile)
      transform_input(lines + 4 * t * depth, line, depth, inputs + (tile - first) * CHANNELS, input_plane);
  }
  memory.hold(block);

  const float *start = (const float*)p.right[0].packed(w.args, batch), *panel = start + column * 9 * depth;
  const float* next_panel = column + WIDTH < p.columns ? panel + 9 * depth * WIDTH : start;
  for (int64_t k = 0; k < depth; k += CHANNELS, inputs += 36 * input_plane) {
    const int64_t count = smaller(CHANNELS, depth - k), quarter = CHANNELS * WIDTH / 4;
    const float* upcoming = k + count < depth ? panel + (k + count) * WIDTH : next_panel;
    for (int at = 0; at < 36; ++at) {  // each product prefetches a quarter of one tap's next weights
      if (at % 6 == 0) WEIGHT_ROWS[at / 6](panel + k * WIDTH, depth * WIDTH, count * WIDTH, weights);
      multiply_panel<float>({inputs + at * input_plane, CHANNELS, weights + at % 6 * WEIGHT_PLANE, sums + at * sum_plane, WIDTH,
                             tiles.count, columns, count, k > 0, upcoming + at / 4 * depth * WIDTH + at % 4 * quarter, 4 * quarter});
    }
  }

  vf32 poison = {};
  for (int64_t tile = first; tile < end;) {
    const Run run = run_at(w, tile, end);
    for (int64_t t = 0; t < run.count; ++t, ++tile)
      poison += transform_output(sums + (tile - first) * WIDTH, sum_plane, columns, lines + 4 * t * WIDTH, line);
    for (int64_t i = 0; i < smaller(4, w.height - run.y); ++i) {
      const int64_t row = (run.image * w.height + run.y + i) * w.width + run.x;
      p.finish(w.args, {batch, 0, row, smaller(4 * run.count, w.width - run.x), column, columns, lines + i * line, WIDTH});
    }
  }
  if (across_lanes(poison, add<vf32>)[0] != 0) __atomic_store_n(&w.spoilt, true, __ATOMIC_RELAXED);
}

}  // namespace winograd
}  // namespace

void convolve_3x3(const Args& args, const Product<float>& p, int64_t height, int64_t width) {
  using namespace winograd;
  const int64_t down = ceil_div(height, 4), across = ceil_div(width, 4), tiles = p.rows / (height * width) * down * across;
  // Transforming the weights costs about as much as three more tiles, and the other transforms add a quarter.
  if (45 * (tiles + 3) >= 9 * p.rows) return multiply(args, p);
  const int64_t panels = ceil_div(p.columns, WIDTH), threads = args.cpu->threads;
  int64_t blocks = ceil_div(tiles, p.blocking.rows ? p.blocking.rows : MOST_TILES);
  while (p.batches * blocks * panels % threads && p.batches * blocks * panels < 8 * threads && tiles / blocks > 12) ++blocks;
  const winograd::Work w{args, p, height, width, down, across, tiles, blocks, panels, false};
  args.cpu->parallel(args.cpu, p.batches * blocks * panels, winograd::work, &w);
  if (w.spoilt) multiply(args, p);
}

}  // namespace tc::kernels
