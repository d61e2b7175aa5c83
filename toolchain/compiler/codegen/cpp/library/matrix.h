// The drivers of matrix products and attention. A generated kernel describes its operands and its epilogue as
// functions on blocks; the drivers own the blocking, the threads and the register tile.
#pragma once
#include "vector_math.h"

namespace tc::kernels {

// Columns of a register tile, and of a panel of packed weights.
template <class T>
constexpr int64_t PANEL = TC_PANEL * 4 / sizeof(T);
constexpr int64_t TILE_ROWS = 6, LOW_ROWS = 3;
// Columns in a unit of work. A narrower one would have its epilogue write memory in pieces too short for the
// prefetcher.
constexpr int64_t STRIP = 64;

// A block of a logical matrix, and row-major memory for it. `column` is a multiple of W, and each row of the memory has
// room for whole vectors. `tap` is the position in a convolution's window.
template <class T>
struct Block {
  int64_t batch, tap, row, rows, column, columns;
  T* data;
  int64_t stride;
  T* second;  // in an epilogue, the second product of a pair
};
template <class T>
using BlockFunction = void (*)(const Args&, const Block<T>&);
template <class T>
using Address = const T* (*)(const Args&, int64_t batch);

// c (+)= a b, for one panel b[depth][PANEL]. Whole vectors of c are written.
template <class T>
struct Panel {
  const T* a;
  int64_t a_stride;
  const void* b;
  T* c;
  int64_t c_stride, rows, columns, depth;
  bool accumulate;
  const void* upcoming;  // memory to prefetch meanwhile
  int64_t upcoming_bytes;
  // If set, this runs on the rows of each tile as soon as they are summed. `block` is that of all the rows.
  BlockFunction<T> finish;
  const Args* args;
  const Block<T>* block;
  int64_t b_stride;  // if not zero, one row takes a whole strip of panels that lie this many elements apart
};

// The types that packed weights may have besides the product's own.
struct bfloat16 {
  uint16_t bits;
};
struct float16 {
  uint16_t bits;
};
struct float8_e4m3fn {
  uint8_t bits;
};
struct float8_e5m2 {
  uint8_t bits;
};

template <class T>
void multiply_panel(const Panel<T>& panel);
// The same for a panel of narrower elements. `room` can hold it as floats.
template <class Stored>
void multiply_narrow_panel(const Panel<float>& panel, float* room);

// The same for words of four 8-bit codes. The weights of the second have the promise `Encoding.short_sums`.
void multiply_bytes(const Panel<int32_t>& panel, int32_t* room);
void multiply_short_sums(const Panel<int32_t>& panel, int32_t*);

// The scales, and any shifts, of one panel of codes: [group][PANEL] each.
enum class Element { kInt8, kFloat16, kBfloat16, kFloat32 };
struct GroupScales {
  int64_t steps;  // in a group
  Element scale_type, shift_type;
  bool shifts_are_zeros;  // and not offsets
  const void *scales, *shifts;
};

// A stretch of a row, rounded to 8 bits for `multiply_nibbles`.
constexpr int ROUNDED_GROUP = 32;
struct RoundedGroup {
  int32_t words[ROUNDED_GROUP / 4];
  int32_t excess;  // what to add to its product with stored nibbles, to get that with their codes
  float scale;
};
void round_row(const float* from, int64_t depth, RoundedGroup* to);

// c = a b, over the whole depth of a panel of codes that have groups. The rows of the second are `RoundedGroup`s.
template <int Bits>
void multiply_scaled_panel(const Panel<float>& panel, const GroupScales& groups, float* room);
void multiply_nibbles(const Panel<float>& panel, const GroupScales& groups, float* room);

struct GroupedWeights {
  void (*multiply)(const Panel<float>&, const GroupScales&, float* room);  // null if the weights have no groups
  void (*round_row)(const float*, int64_t, RoundedGroup*);                 // if `multiply` takes rounded rows
  int64_t panel_bytes;
  GroupScales form;
  Address<void> scales, shifts;
};

// The right operand: packed at build time, or filled as [depth][column], or as [column][depth] if `transposed`.
template <class T>
struct Weights {
  Address<void> packed;
  int64_t element_bytes;
  void (*narrow)(const Panel<T>&, T* room);  // if the packed elements are not Ts
  BlockFunction<T> fill;
  bool transposed;
  GroupedWeights grouped;
};

// What `--tune` chooses. A zero leaves the choice to the driver.
struct Blocking {
  int64_t rows;   // in a block of the left operand; for Winograd's method, tiles
  int64_t depth;  // of the part of a panel that is multiplied at a time
};

// The rows that are not padding, for one tap of a window and one line of the image. `start` is that of row 0.
template <class T>
struct TapRows {
  const T* start;
  int64_t first, end;
  // Keeps the rows i for which `step * i + offset >= 0`.
  void require(int64_t step, int64_t offset) {
    if (step > 0) first = larger(first, -floor_div(offset, step));
    if (step < 0) end = smaller(end, floor_div(offset, -step) + 1);
    if (step == 0 && offset < 0) end = 0;
  }
};

// In a product of codes with packed weights, T is int32_t, and `depth` and the strides count words of four codes.
template <class T>
struct Product {
  int64_t batches, rows, columns, taps, depth;
  Address<T> left;  // if the left operand can be read where it is, `left_stride` apart; else it is filled
  int64_t left_stride;
  BlockFunction<T> fill_left;
  int products;
  Weights<T> right[2];
  BlockFunction<T> finish;
  Blocking blocking;
  // If set, a convolution reads its input where it lies, `left_stride` apart within each line of `line_rows` rows.
  TapRows<T> (*tap_rows)(const Args&, int64_t batch, int64_t tap, int64_t line);
  int64_t line_rows;
  // If set, each batch has its own rows: those from `ends[batch - 1]` up to `ends[batch]`. The last batch has no terms.
  const int64_t* ends;
};

// A Fourier transform. Each batch is a matrix with a row for each point and a column for each signal, and `second`
// holds the imaginary parts. A function whose flag is set takes the transpose of that matrix.
template <class T>
struct Transform {
  int64_t batches, signals, length, kept;
  bool inverse, real, hermitian;
  BlockFunction<T> fill;
  bool fill_transposed;
  BlockFunction<T> finish;
  bool finish_transposed;
};

// See `graph.Factor`.
enum class Method { kCholesky, kLu, kSolveLower, kSolveUpper };
template <class T>
struct Factorization {
  int64_t batches, rows, columns;
  Method method;
  bool unit;
  BlockFunction<T> fill, fill_triangle, finish;
};

struct KeyRange {
  int64_t first, stop;
};

enum class Statistic : uint8_t { kNone, kLogSumExp, kMaximum };  // see `graph.Statistic`

template <class T>
struct Attention {
  int64_t batches, queries, keys, depth, width;
  T scale;
  bool causal;
  bool same_bias;  // for every query
  BlockFunction<T> fill_queries, fill_keys, fill_values, fill_bias;
  KeyRange (*key_range)(const Args& args, int64_t batch, int64_t query);  // null if every key may be seen
  BlockFunction<T> finish;
  bool written_out;  // see `graph.WrittenAttention`
  bool bias_fills;
  // A score function, which changes a block in place. The rows are keys in the first, and queries in the second.
  BlockFunction<T> modify_by_keys, modify_by_queries;
  Statistic statistic;
};

template <class T>
void multiply(const Args& args, const Product<T>& product);
template <class T>
void attend(const Args& args, const Attention<T>& attention);
template <class T>
void transform(const Args& args, const Transform<T>& transform);
template <class T>
void factorize(const Args& args, const Factorization<T>& factorization);

// The operands are filled, and hold int8 values. There is one tap.
void multiply_integers(const Args& args, const Product<int32_t>& product);

// `product.batches` counts the groups. `read_ends` writes the row at which each one ends.
template <class T>
void multiply_groups(const Args& args, Product<T> product, void (*read_ends)(const Args&, int64_t* ends));

// Runs `body(unit, scratch)` for each unit, on as many threads as `cost`, in instructions for each, is worth.
template <class Body>
TC_INLINE void for_each_unit(tc_cpu* cpu, int64_t units, double cost, const Body& body) {
  struct Context {
    const Body& body;
    int64_t units, tasks;
  } context{body, units, task_count(cpu, units, cost)};
  auto task = [](const void* given, int64_t number, void* scratch) {
    const Context& c = *(const Context*)given;
    for (int64_t unit = c.units * number / c.tasks; unit < c.units * (number + 1) / c.tasks; ++unit)
      c.body(unit, scratch);
  };
  cpu->parallel(cpu, context.tasks, task, &context);
}

// A product that is a 3x3 convolution of stride 1 over images of this size, with packed weights and a filled input.
// If `guarded`, each output's error depends on its own window alone: see winograd.cpp.
void convolve_3x3(const Args& args, const Product<float>& product, int64_t height, int64_t width, bool guarded);

// to[j][i] = from[i][j], in whole squares of W. Rows of `from` beyond `rows` count as zeros.
template <class T>
void transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to, int64_t to_stride);

// Writes the block one column after the other, so that each cache line of a transposed result is visited once.
template <class T>
TC_INLINE void store_by_columns(const Block<T>& block, T* __restrict to, const int64_t* row_starts,
                                int64_t column_step) {
  const T* from = block.data;
  const int64_t rows = block.rows, stride = block.stride, end = block.column + block.columns;
  for (int64_t column = block.column; column < end; ++column, ++from) {
    T* const __restrict own = to + column * column_step;
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < rows; ++i) own[row_starts[i]] = from[i * stride];
  }
}

// Copies a run of codes, or writes `padding` if there is none. It may write a vector too many.
TC_INLINE void copy_codes(void* __restrict to, const void* __restrict from, int64_t count, int padding) {
  constexpr int64_t VECTOR = sizeof(vi32);
  if (!from) {
    for (int64_t k = 0; k < count; k += VECTOR) __builtin_memset((char*)to + k, padding, VECTOR);
    return;
  }
  int64_t k = 0;
  for (; k + VECTOR <= count; k += VECTOR)
    store((int32_t*)((char*)to + k), load((const int32_t*)((const char*)from + k)));
  TC_UNROLLED(halving, 4) {
    const int64_t piece = VECTOR >> (halving + 1);
    if (piece >= 4 && count & piece) __builtin_memcpy((char*)to + k, (const char*)from + k, piece), k += piece;
  }
}

// A part of `total` things that are dealt into `parts` as evenly as can be.
struct Share {
  int64_t first, count;
  Share(int64_t total, int64_t parts, int64_t which)
      : first(total * which / parts), count(total * (which + 1) / parts - first) {}
};

}  // namespace tc::kernels
