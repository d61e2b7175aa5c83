// Matrix products and convolutions, for element type TC_REAL. With int32_t, an element is a word of four 8-bit codes.
//
// A unit of work is a block of rows times a strip of columns. The block of the left operand stays in the second-level
// cache while panels of the right one stream past in memory order, each part prefetched during the one before. The
// epilogue runs after each register tile, so that its memory traffic hides behind the next tile's arithmetic.
// Weights that are few enough stay in that cache too, and then the next block of the left operand is prefetched.
#include "matrix.h"

namespace tc::kernels {
namespace {
namespace product {

typedef TC_REAL Real;
constexpr int64_t WIDTH = PANEL<Real>;
constexpr int64_t DEPTH = TC_DEPTH;  // of the part of a panel that stays in the first-level cache
constexpr int64_t BLOCK_BYTES = 256 << 10, FEWEST_ROWS = 72, MOST_ROWS = 144;
constexpr int64_t RESIDENT_WEIGHT_BYTES = 256 << 10;
constexpr int64_t STREAM_AHEAD = 4096;    // bytes by which the prefetch leads when each weight is used by one tile only
constexpr double WORTH_A_THREAD = 1.5e5;  // multiply-adds
constexpr int64_t PANEL_COST_IN_ROWS = 12;  // fetching a panel takes about as long as multiplying it by this many rows

// Each worker gets `each` units. The few that are left over are cut into `slices` of rows, one for each worker.
struct Split {
  int64_t height, blocks, units, each, slices;

  Split(const Product<Real>& p, int64_t wanted_blocks, int64_t strips, int64_t workers) {
    height = smaller(round_up(ceil_div(p.rows, wanted_blocks), TILE_ROWS), p.rows);
    blocks = ceil_div(p.rows, height);
    units = p.batches * blocks * strips;
    each = units / workers;
    slices = units % workers ? smaller(workers / (units % workers), ceil_div(height, TILE_ROWS)) : 0;
  }
  int64_t cost() const {
    return each * (height + PANEL_COST_IN_ROWS) + (slices ? height / slices + PANEL_COST_IN_ROWS : 0);
  }
};

struct Work {
  const Args& args;
  const Product<Real>& p;
  int64_t strips, workers, part;
  Split split;
  bool weights_stay;  // in the cache, from one block of a dense left operand to the next
};

template <class T>
constexpr bool IS_CODES = T(0.5) == 0;

template <class T>
void multiply_packed(const Weights<T>& b, const Panel<T>& tile, T* room) {
  if (b.narrow) return b.narrow(tile, room);
  if constexpr (!IS_CODES<T>) multiply_panel(tile);
}

// `tile` has the left operand, the sums and the epilogue of the whole depth. If it has something `upcoming`, that
// is prefetched in place of the weights.
void packed_panel(const Work& w, const Weights<Real>& b, int64_t batch, int64_t column, Panel<Real> tile, Real* room) {
  const char* const other = (const char*)tile.upcoming;
  const int64_t other_step = other ? ceil_div(tile.upcoming_bytes, w.p.depth) : 0;
  const int64_t depth = w.p.taps * w.p.depth, step = WIDTH * b.element_bytes;
  const char *first = (const char*)b.packed(w.args, batch), *panel = first + column / WIDTH * depth * step;
  const BlockFunction<Real> finish = tile.finish;
  for (int64_t k = 0; k < depth; k += w.part, tile.a += w.part) {
    const bool last = k + w.part >= depth;
    tile.b = panel + k * step;
    tile.depth = last ? depth - k : w.part;
    tile.accumulate = k > 0;
    tile.finish = last ? finish : nullptr;
    if (other) {
      tile.upcoming = other + k * other_step;
      tile.upcoming_bytes = tile.depth * other_step;
    } else if (tile.rows <= TILE_ROWS) {
      tile.upcoming = panel + k * step + STREAM_AHEAD;
      tile.upcoming_bytes = tile.rows <= LOW_ROWS ? tile.depth * step : 0;  // fetching only some lines does harm
    } else {
      tile.upcoming = last && column + WIDTH >= w.p.columns ? first : panel + (k + tile.depth) * step;
      tile.upcoming_bytes = w.part * step;
    }
    multiply_packed(b, tile, room);
  }
}

int64_t bytes_of(Element type) { return type == Element::kInt8 ? 1 : type == Element::kFloat32 ? 4 : 2; }

template <class T>
void grouped_panel(const Work& w, const Weights<T>& b, int64_t batch, int64_t column, Panel<T> tile, T* room) {
  if constexpr (is_float32<vec<T>>) {
    const GroupedWeights& g = b.grouped;
    tile.depth = w.p.taps * w.p.depth;
    tile.b = (const char*)b.packed(w.args, batch) + column / WIDTH * g.panel_bytes;
    tile.upcoming_bytes = 0;
    GroupScales own = g.form;
    const int64_t earlier = column * ceil_div(tile.depth, own.steps);
    own.scales = (const char*)g.scales(w.args, batch) + earlier * bytes_of(own.scale_type);
    own.shifts = g.shifts ? (const char*)g.shifts(w.args, batch) + earlier * bytes_of(own.shift_type) : nullptr;
    g.multiply(tile, own, room);
  }
}

template <class T>
void filled_panel(const Work& w, const Weights<T>& b, int64_t batch, int64_t column, Panel<T> tile, T* room) {
  Real* lying = room + (DEPTH + W) * WIDTH;
  const Real* a = tile.a;
  const BlockFunction<Real> finish = tile.finish;
  tile.b = room;
  for (int64_t tap = 0; tap < w.p.taps; ++tap) {
    for (int64_t k = 0; k < w.p.depth; k += DEPTH) {
      tile.a = a + tap * w.p.depth + k;
      tile.depth = smaller(DEPTH, w.p.depth - k);
      tile.accumulate = tap || k;
      tile.finish = tap + 1 == w.p.taps && k + DEPTH >= w.p.depth ? finish : nullptr;
      if (b.transposed) {
        b.fill(w.args, {batch, tap, column, tile.columns, k, tile.depth, lying, DEPTH + W});
        transpose(lying, DEPTH + W, tile.columns, tile.depth, room, WIDTH);
      } else {
        b.fill(w.args, {batch, tap, k, tile.depth, column, tile.columns, room, WIDTH});
      }
      multiply_panel(tile);
    }
  }
}

template <class T>
void multiply_column(const Work& w, const Weights<T>& b, int64_t batch, int64_t column, Panel<T> tile, T* room) {
  if (b.grouped.multiply) return grouped_panel(w, b, batch, column, tile, room);
  if (b.packed) return packed_panel(w, b, batch, column, tile, room);
  if constexpr (!IS_CODES<T>) filled_panel(w, b, batch, column, tile, room);
}

// The length of a row of the left operand as the tiles read it, if it is rounded first, and otherwise 0.
int64_t rounded_length(const Product<Real>& p) {
  const int64_t groups = p.right[0].grouped.round_row ? ceil_div(p.taps * p.depth, ROUNDED_GROUP) : 0;
  return groups * sizeof(RoundedGroup) / sizeof(Real);
}

// A convolution with few outputs uses each input so little that copying it would take much of the time.
void convolve_in_place(const Work& w, const Block<Real>& result, Real* room) {
  const Product<Real>& p = w.p;
  const Weights<Real>& b = p.right[0];
  const char* const weights = (const char*)b.packed(w.args, result.batch);
  const int64_t end = result.row + result.rows, step = WIDTH * b.element_bytes;
  __builtin_memset(result.data, 0, result.rows * STRIP * sizeof(Real));
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    for (int64_t line = result.row / p.line_rows, row = line * p.line_rows; row < end; ++line, row += p.line_rows) {
      const TapRows<Real> rows = p.tap_rows(w.args, result.batch, tap, line);
      const int64_t first = larger(rows.first, result.row - row), count = smaller(rows.end, end - row) - first;
      for (int64_t at = 0; count > 0 && at < result.columns; at += WIDTH) {
        for (int64_t k = 0; k < p.depth; k += w.part) {
          const char* panel = weights + (((result.column + at) / WIDTH * p.taps + tap) * p.depth + k) * step;
          Real* sums = result.data + (row + first - result.row) * STRIP + at;
          const Panel<Real> tile{rows.start + first * p.left_stride + k,
                                 p.left_stride,
                                 panel,
                                 sums,
                                 STRIP,
                                 count,
                                 smaller(WIDTH, result.columns - at),
                                 smaller(w.part, p.depth - k),
                                 true};
          multiply_packed(b, tile, room);
        }
      }
    }
  }
  p.finish(w.args, result);
}

// The rows `slice` of the block that starts at `row`, in one strip. `block` is that block's number.
void multiply_strip(const Work& w, int64_t batch, int64_t row, const Share& slice, int64_t strip, int64_t block,
                    bool has_weights, void* scratch) {
  const Product<Real>& p = w.p;
  const Split& split = w.split;
  const int64_t depth = p.ends && batch + 1 == p.batches ? 0 : p.taps * p.depth;
  int64_t stride = p.left ? p.left_stride : round_up(depth + W, 16);
  const int64_t sums_size = split.height * STRIP, room_size = 2 * (larger(DEPTH, w.part) + W) * WIDTH;
  const int64_t filled_size = p.fill_left ? split.height * stride : 0, rounded_stride = rounded_length(p);
  Scratch memory(w.args.cpu, scratch,
                 (2 * sums_size + room_size + filled_size + split.height * rounded_stride) * sizeof(Real));
  if (!memory.data) return;
  Real *sums = (Real*)memory.data, *room = sums + 2 * sums_size, *filled = room + room_size;
  const Real* left = (p.left ? p.left(w.args, batch) + row * stride : filled) + slice.first * stride;
  Real* const rounded = filled + filled_size + slice.first * rounded_stride;
  if ((p.fill_left || rounded_stride) && depth && !memory.holds(block)) {
    for (int64_t tap = 0; p.fill_left && tap < p.taps; ++tap)
      p.fill_left(w.args, {batch, tap, row + slice.first, slice.count, 0, p.depth,
                           filled + slice.first * stride + tap * p.depth, stride});
    for (int64_t i = 0; rounded_stride && i < slice.count; ++i)
      p.right[0].grouped.round_row((const float*)(left + i * stride), depth,
                                   (RoundedGroup*)(rounded + i * rounded_stride));
    memory.hold(slice.count == smaller(split.height, p.rows - row) || p.ends ? block : -1);
  }
  if (rounded_stride) left = rounded, stride = rounded_stride;

  const int64_t column = strip * STRIP, end = smaller(column + STRIP, p.columns);
  const Block<Real> result{batch, 0,     row + slice.first, slice.count, column, end - column,
                           sums,  STRIP, sums + sums_size};
  if (depth == 0) {
    __builtin_memset(sums, 0, 2 * sums_size * sizeof(Real));
    return p.finish(w.args, result);
  }
  if (p.tap_rows) return convolve_in_place(w, result, room);
  // One row is bound by memory, which delivers several streams faster than one.
  const bool abreast = slice.count == 1 && WIDTH < STRIP && end - column == STRIP && p.right[0].packed &&
                       !IS_CODES<Real> && !p.right[0].grouped.multiply;
  for (int64_t at = column, width = abreast ? STRIP : WIDTH; at < end; at += width) {
    for (int which = 0; which < p.products; ++which) {
      Panel<Real> tile{left,
                       stride,
                       nullptr,
                       sums + which * sums_size + (at - column),
                       STRIP,
                       slice.count,
                       smaller(width, end - at)};
      tile.b_stride = abreast ? depth * WIDTH : 0;
      if (has_weights) {
        tile.upcoming_bytes = split.height * stride * sizeof(Real) / ceil_div(p.columns, WIDTH);
        tile.upcoming = (const char*)(left + split.height * stride) + at / WIDTH * tile.upcoming_bytes;
      }
      if (at + width >= end && which + 1 == p.products)
        tile.finish = p.finish, tile.args = &w.args, tile.block = &result;
      multiply_column(w, p.right[which], batch, at, tile, room);
    }
  }
}

void work(const void* context, int64_t task, void* scratch) {
  const Work& w = *(const Work*)context;
  const Split& split = w.split;
  const int64_t tasks_each = split.each + (split.slices > 0), worker = task / tasks_each;
  const bool sliced = task % tasks_each == split.each;
  const int64_t unit =
      sliced ? split.each * w.workers + worker / split.slices : worker * split.each + task % tasks_each;
  if (unit >= split.units) return;
  const int64_t block = unit / w.strips, batch = block / split.blocks, row = block % split.blocks * split.height;
  const Share slice(smaller(split.height, w.p.rows - row), sliced ? split.slices : 1,
                    sliced ? worker % split.slices : 0);
  const bool has_weights = w.weights_stay && row && block > worker * split.each / w.strips;
  if (slice.count) multiply_strip(w, batch, row, slice, unit % w.strips, block, has_weights, scratch);
}

int64_t depth_part(const Product<Real>& p) {
  const int64_t depth = larger(p.taps * p.depth, 1);
  return round_up(ceil_div(depth, ceil_div(depth, p.blocking.depth ? p.blocking.depth : DEPTH)), 4);
}

int64_t block_height(const Product<Real>& p, int64_t row_bytes) {
  const int64_t read_bytes = rounded_length(p) ? rounded_length(p) * sizeof(Real) : row_bytes;
  int64_t height = smaller(larger(BLOCK_BYTES / read_bytes, FEWEST_ROWS), MOST_ROWS);
  if (p.rows <= MOST_ROWS) height = p.rows;  // the weights then pass only once
  if (p.tap_rows && p.line_rows <= MOST_ROWS) height = smaller(MOST_ROWS / p.line_rows * p.line_rows, p.rows);
  if (p.blocking.rows) height = p.blocking.rows;
  return p.fill_left || rounded_length(p) ? smaller(height, larger(TC_SCRATCH_BYTES / 2 / row_bytes, TILE_ROWS))
                                          : height;
}

}  // namespace product
}  // namespace

template <class T>
void multiply(const Args& args, const Product<T>& p) {
  using namespace product;
  const int64_t depth = larger(p.taps * p.depth, 1), strips = ceil_div(p.columns, STRIP);
  const double worthwhile = double(p.batches) * larger(p.rows, 4) * p.columns * depth * p.products / WORTH_A_THREAD;
  const int64_t workers = worthwhile < args.cpu->threads ? larger(int64_t(worthwhile), 1) : args.cpu->threads;
  const int64_t fewest = ceil_div(p.rows, block_height(p, depth * sizeof(T)));
  Split best(p, fewest, strips, workers);
  for (int64_t blocks = fewest + 1; best.each < 8 && blocks < fewest + smaller(workers, p.rows / 24); ++blocks) {
    if (Split other(p, blocks, strips, workers); other.cost() < best.cost()) best = other;
  }
  const bool weights_stay = p.left && p.left_stride == depth && p.taps == 1 && p.products == 1 && p.right[0].packed &&
                            p.columns * depth * p.right[0].element_bytes <= RESIDENT_WEIGHT_BYTES;
  const product::Work w{args, p, strips, workers, depth_part(p), best, weights_stay};
  args.cpu->parallel_on(args.cpu, workers, workers * (best.each + (best.slices > 0)), product::work, &w);
}

// Groups differ in size, so each unit of work is a task, and threads take them as they come.
template <class T>
void multiply_groups(const Args& args, Product<T> p, void (*read_ends)(const Args&, int64_t* ends)) {
  using namespace product;
  const int64_t strips = ceil_div(p.columns, STRIP);
  Split split(p, ceil_div(p.rows, block_height(p, larger(p.depth, 1) * sizeof(T))), strips, 1);
  int64_t* const ends = (int64_t*)__builtin_malloc(2 * (p.batches + 1) * sizeof(int64_t));
  if (!ends) return args.cpu->fail(args.cpu, OUT_OF_MEMORY, 2 * (p.batches + 1) * sizeof(int64_t));
  int64_t* const blocks_through = ends + p.batches + 1;
  read_ends(args, ends);
  ends[p.batches++] = p.rows;
  p.ends = ends;
  for (int64_t group = 0, start = 0, blocks = 0; group < p.batches; start = ends[group++]) {
    ends[group] = smaller(larger(ends[group], start), p.rows);
    blocks_through[group] = blocks += ceil_div(ends[group] - start, split.height);
  }
  const product::Work w{args, p, strips, 0, depth_part(p), split};
  auto task = [](const void* context, int64_t unit, void* scratch) {
    const product::Work& w = *(const product::Work*)context;
    const int64_t *ends = w.p.ends, *blocks_through = ends + w.p.batches, block = unit / w.strips;
    int64_t group = 0;
    while (blocks_through[group] <= block) ++group;
    const int64_t start = group ? ends[group - 1] : 0, earlier = group ? blocks_through[group - 1] : 0;
    const Share rows(ends[group] - start, blocks_through[group] - earlier, block - earlier);
    multiply_strip(w, group, start + rows.first, Share(rows.count, 1, 0), unit % w.strips, block, false, scratch);
  };
  args.cpu->parallel(args.cpu, blocks_through[p.batches - 1] * strips, task, &w);
  __builtin_free(ends);
}

template void multiply(const Args&, const Product<TC_REAL>&);
template void multiply_groups(const Args&, Product<TC_REAL>, void (*)(const Args&, int64_t*));

}  // namespace tc::kernels
