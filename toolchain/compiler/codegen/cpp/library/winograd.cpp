// 3x3 convolutions of stride 1 by Winograd's minimal filtering: a 4x4 tile of outputs takes 36 products for each pair
// of channels, not 144. The evaluation points 0, +-5/8, +-3/2 and infinity keep the rounding error near that of the
// direct sum. Weights are transformed as they stream past, so they are stored once and in the usual panels.
//
// Its rounding error follows the largest values in a tile's 6x6 inputs, while the direct sum's follows an output's own
// window. So a guard estimates each tile's error scale, and proves of each output that the magnitudes of the products
// in its window add up to a fair part of that scale. A tile for which it cannot, or that holds an infinity or NaN, is
// summed directly. `--math fast` keeps only the test for infinities and NaN.
#include "matrix.h"

namespace tc::kernels {
namespace {
namespace winograd {

constexpr int64_t WIDTH = PANEL<float>;
constexpr int64_t CHANNELS = 32;  // transformed at a time
constexpr int64_t MOST_TILES = 30;
constexpr int64_t PAD = 16;  // keeps the 36 planes out of each other's cache sets
constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;
constexpr int PLANES = 37;  // the last holds squared magnitudes, whose product gives the error scale
constexpr int VECTORS = WIDTH / W;

// The greater of a magnitude and that of `x`. Compared as integers, NaN is the greatest of all.
TC_INLINE vf32 peak(vf32 so_far, vf32 x) {
  const vi32 a = bits<vi32>(so_far), b = bits<vi32>(magnitude(x));
  return bits<vf32>(a > b ? a : b);
}

// Tiny magnitudes count as zero, so that the product of two squares is never subnormal, which would be slow.
TC_INLINE vf32 squared(vf32 x) {
  x = x < 0x1p-31f ? vf32{} : x;
  return x * x;
}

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
  bool guarded;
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
    if (y - h > 2 || beyond > 2)
      __builtin_memset(line + i * depth, 0, depth * sizeof(float));
    else
      w.p.fill_left(w.args, {batch, (y - h) * 3 + beyond, row + w.width - 1, 1, 0, depth, line + i * depth, depth});
  }
}

// `to` is [channels / CHANNELS][PLANES][plane], so that the products read it from start to end.
void transform_input(const float* patch, int64_t line, int64_t depth, float* to, int64_t plane) {
  for (int64_t c = 0; c < depth; c += W) {
    float* out = to + c / CHANNELS * PLANES * plane + c % CHANNELS;
    Six columns[6];
    vf32 largest = {};
    for (int j = 0; j < 6; ++j) {
      Six d;
      TC_UNROLLED(i, 6) d.at[i] = load(patch + i * line + j * depth + c);
      TC_UNROLLED(i, 6) largest = peak(largest, d.at[i]);
      columns[j] = spread_input(d);
    }
    store(out + 36 * plane, squared(largest));
    for (int i = 0; i < 6; ++i) {
      Six d;
      TC_UNROLLED(j, 6) d.at[j] = columns[j].at[i];
      d = spread_input(d);
      TC_UNROLLED(j, 6) store(out + (i * 6 + j) * plane, d.at[j]);
    }
  }
}

constexpr int64_t WEIGHT_PLANE = CHANNELS * WIDTH + PAD;

// The vector after that at `k` in a panel, of which only the first `columns` count.
TC_INLINE int64_t next_vector(int64_t k, int64_t columns) {
  return VECTORS <= 2 || ((k + W) & (WIDTH - 1)) < columns ? k + W : (k | (WIDTH - 1)) + 1;
}

// One row of the 6x6 at a time, so that the six planes are still in the first-level cache when they are multiplied.
template <int Row>
void transform_weights(const float* from, int64_t tap, int64_t count, int64_t columns, float* to) {
  const int64_t plane = WEIGHT_PLANE;
  for (int64_t k = 0; k < count; k = next_vector(k, columns)) {
    vf32 g[3];
    TC_UNROLLED(j, 3)
    g[j] = spread_weights(load(from + j * tap + k), load(from + (3 + j) * tap + k), load(from + (6 + j) * tap + k))
               .at[Row];
    Six u = spread_weights(g[0], g[1], g[2]);
    TC_UNROLLED(j, 6) store(to + j * plane + k, u.at[j]);
  }
}
constexpr decltype(&transform_weights<0>) WEIGHT_ROWS[] = {transform_weights<0>, transform_weights<1>,
                                                           transform_weights<2>, transform_weights<3>,
                                                           transform_weights<4>, transform_weights<5>};

void square_weights(const float* from, int64_t tap, int64_t count, int64_t columns, float* to) {
  for (int64_t k = 0; k < count; k = next_vector(k, columns)) {
    vf32 largest = {};
    TC_UNROLLED(t, 9) largest = peak(largest, load(from + t * tap + k));
    store(to + k, squared(largest));
  }
}

// Writes the 4x4 outputs, and for each vector of columns the largest of their magnitudes.
void transform_output(const float* from, int64_t plane, int64_t columns, float* to, int64_t line, vf32* largest) {
  for (int64_t c = 0; c < columns; c += W) {
    Six parts[6];
    for (int j = 0; j < 6; ++j) {
      Six m;
      TC_UNROLLED(i, 6) m.at[i] = load(from + (i * 6 + j) * plane + c);
      parts[j] = gather_outputs(m);
    }
    vf32 so_far = {};
    for (int i = 0; i < 4; ++i) {
      Six m;
      TC_UNROLLED(j, 6) m.at[j] = parts[j].at[i];
      m = gather_outputs(m);
      TC_UNROLLED(j, 4) store(to + i * line + j * WIDTH + c, m.at[j]);
      TC_UNROLLED(j, 4) so_far = peak(so_far, m.at[j]);
    }
    largest[c / W] = so_far;
  }
}

// One tile's outputs for one panel of weights. Output (i, j) is row `row + i * width + j` of the product.
struct Outputs {
  int64_t batch, row, down, across, columns;
  const float* panel;
  float* data;
  int64_t line;
};

// Whether the magnitudes of the products in one window add up to `wanted`. The first few channels usually do.
bool window_reaches(const Work& w, const Outputs& o, int64_t row, const vf32* wanted, int64_t& steps_left) {
  constexpr int STEPS = 16;
  const int64_t depth = w.p.depth;
  vf32 sums[2][VECTORS] = {};
  for (int turn = 0; turn < 9; ++turn) {
    const int tap = (4 + 4 * turn) % 9;  // the centre comes first, since it is never padding
    for (int64_t k = 0; k < depth; k += STEPS) {
      float x[STEPS];
      w.p.fill_left(w.args, {o.batch, tap, row, 1, k, STEPS, x, STEPS});
      const float* weights = o.panel + (tap * depth + k) * WIDTH;
      TC_UNROLLED(i, STEPS)
      TC_UNROLLED(v, VECTORS) sums[i % 2][v] += magnitude(x[i] * load(weights + i * WIDTH + v * W));
      vbool lacking = {};
      TC_UNROLLED(v, VECTORS) lacking |= sums[0][v] + sums[1][v] < wanted[v];
      if (!any_lane(lacking)) return true;
      if ((steps_left -= STEPS) < 0) return false;
    }
  }
  return false;
}

// `squares` is the tile's part of the last plane, and `largest` comes from `transform_output`.
bool is_accurate(const Work& w, const Outputs& o, const float* squares, const vf32* largest) {
  const int vectors = ceil_div(o.columns, W);
  const float part = 2.0f / smaller(w.p.depth, 64);  // the direct sum's bound shrinks with its length
  vf32 fair[VECTORS] = {};
  for (int v = 0; v < vectors; ++v) {
    fair[v] = part * (w.guarded ? sqrt(load(squares + v * W)) + 0.25f * largest[v] : largest[v]);
    if (any_lane(~(fair[v] < __builtin_inff()))) return false;
  }
  if (!w.guarded) return true;
  // An output is no greater than the sum of its products' magnitudes, so only small ones need a look at their windows.
  uint32_t small = 0;
  for (int i = 0; i < o.down; ++i) {
    for (int j = 0; j < o.across; ++j) {
      vbool lanes = {};
      TC_UNROLLED(v, VECTORS) lanes |= magnitude(load(o.data + i * o.line + j * WIDTH + v * W)) < fair[v];
      small |= uint32_t(any_lane(lanes)) << (4 * i + j);
    }
  }
  int64_t steps_left = 18 * w.p.depth;  // beyond this, looking costs more than the direct sum
  for (; small; small &= small - 1) {
    const int i = __builtin_ctz(small) / 4, j = __builtin_ctz(small) % 4;
    vf32 wanted[VECTORS];
    TC_UNROLLED(v, VECTORS) {
      wanted[v] = magnitude(load(o.data + i * o.line + j * WIDTH + v * W)) < fair[v] ? fair[v] : vf32{};
    }
    if (!window_reaches(w, o, o.row + i * w.width + j, wanted, steps_left)) return false;
  }
  return true;
}

// `room` holds four rows of the input.
void sum_directly(const Work& w, const Outputs& o, float* room) {
  const int64_t depth = w.p.depth;
  for (int tap = 0; tap < 9; ++tap) {
    for (int i = 0; i < o.down; ++i) {
      w.p.fill_left(w.args, {o.batch, tap, o.row + i * w.width, o.across, 0, depth, room, depth});
      multiply_panel<float>({room, depth, o.panel + tap * depth * WIDTH, o.data + i * o.line, WIDTH, o.across,
                             o.columns, depth, tap > 0});
    }
  }
}

void work(const void* context, int64_t task, void* scratch) {
  const Work& w = *(const Work*)context;
  const Product<float>& p = w.p;
  const int64_t block = task / w.panels, batch = block / w.blocks, column = task % w.panels * WIDTH;
  const int64_t depth = p.depth, columns = smaller(WIDTH, p.columns - column), most = ceil_div(w.tiles, w.blocks);
  const Share tiles(w.tiles, w.blocks, block % w.blocks);
  const int64_t first = tiles.first, end = first + tiles.count;
  const int64_t input_plane = most * CHANNELS + PAD, sum_plane = most * WIDTH + PAD,
                input_size = ceil_div(depth, CHANNELS) * PLANES * input_plane;
  const int64_t line = (4 * smaller(most, w.across) + 2) * larger(depth, WIDTH) + PAD;
  Scratch memory(w.args.cpu, scratch,
                 (input_size + PLANES * sum_plane + 6 * (WEIGHT_PLANE + line) + 4 * depth) * sizeof(float));
  if (!memory.data) return;
  float *inputs = (float*)memory.data, *sums = inputs + input_size;
  float *weights = sums + PLANES * sum_plane, *lines = weights + 6 * WEIGHT_PLANE, *room = lines + 6 * line;

  for (int64_t tile = first; tile < end && !memory.holds(block);) {
    const Run run = run_at(w, tile, end);
    for (int i = 0; i < 6; ++i) read_line(w, batch, run.image, run.y + i, run.x, 4 * run.count + 2, lines + i * line);
    for (int64_t t = 0; t < run.count; ++t, ++tile)
      transform_input(lines + 4 * t * depth, line, depth, inputs + (tile - first) * CHANNELS, input_plane);
  }
  memory.hold(block);

  const float *start = (const float*)p.right[0].packed(w.args, batch), *panel = start + column * 9 * depth;
  const float* next_panel = column + WIDTH < p.columns ? panel + 9 * depth * WIDTH : start;
  for (int64_t k = 0; k < depth; k += CHANNELS, inputs += PLANES * input_plane) {
    const int64_t count = smaller(CHANNELS, depth - k), quarter = CHANNELS * WIDTH / 4;
    const float* upcoming = k + count < depth ? panel + (k + count) * WIDTH : next_panel;
    for (int at = 0; at < 36; ++at) {  // each product prefetches a quarter of one tap's next weights
      if (at % 6 == 0) WEIGHT_ROWS[at / 6](panel + k * WIDTH, depth * WIDTH, count * WIDTH, columns, weights);
      multiply_panel<float>({inputs + at * input_plane, CHANNELS, weights + at % 6 * WEIGHT_PLANE,
                             sums + at * sum_plane, WIDTH, tiles.count, columns, count, k > 0,
                             upcoming + at / 4 * depth * WIDTH + at % 4 * quarter, 4 * quarter});
    }
    if (!w.guarded) continue;
    square_weights(panel + k * WIDTH, depth * WIDTH, count * WIDTH, columns, weights);
    multiply_panel<float>({inputs + 36 * input_plane, CHANNELS, weights, sums + 36 * sum_plane, WIDTH, tiles.count,
                           columns, count, k > 0});
  }

  for (int64_t tile = first; tile < end;) {
    const Run run = run_at(w, tile, end);
    const int64_t row = (run.image * w.height + run.y) * w.width + run.x, down = smaller(4, w.height - run.y);
    for (int64_t t = 0; t < run.count; ++t, ++tile) {
      const float* planes = sums + (tile - first) * WIDTH;
      const Outputs outputs{batch, row + 4 * t,           down, smaller(4, w.width - run.x - 4 * t), columns,
                            panel, lines + 4 * t * WIDTH, line};
      vf32 largest[VECTORS];
      transform_output(planes, sum_plane, columns, outputs.data, line, largest);
      if (!is_accurate(w, outputs, planes + 36 * sum_plane, largest)) sum_directly(w, outputs, room);
    }
    for (int64_t i = 0; i < down; ++i) {
      p.finish(w.args, {batch, 0, row + i * w.width, smaller(4 * run.count, w.width - run.x), column, columns,
                        lines + i * line, WIDTH});
    }
  }
}

}  // namespace winograd
}  // namespace

void convolve_3x3(const Args& args, const Product<float>& p, int64_t height, int64_t width, bool guarded) {
  using namespace winograd;
  const int64_t down = ceil_div(height, 4), across = ceil_div(width, 4),
                tiles = p.rows / (height * width) * down * across;
  // Transforming the weights costs about as much as three more tiles, and the other transforms add a quarter.
  if (45 * (tiles + 3) >= 9 * p.rows) return multiply(args, p);
  const int64_t panels = ceil_div(p.columns, WIDTH), threads = args.cpu->threads;
  int64_t blocks = ceil_div(tiles, p.blocking.rows ? p.blocking.rows : MOST_TILES);
  while (p.batches * blocks * panels % threads && p.batches * blocks * panels < 8 * threads && tiles / blocks > 12)
    ++blocks;
  const winograd::Work w{args, p, height, width, down, across, tiles, blocks, panels, guarded};
  args.cpu->parallel(args.cpu, p.batches * blocks * panels, winograd::work, &w);
}

}  // namespace tc::kernels
