// The drivers of matrix products and attention. A generated kernel describes its operands and its epilogue as
// functions on blocks; the drivers own the blocking, the threads and the register tile.
#pragma once
#include "vector_math.h"

namespace tc {

// Columns of a register tile, and of a panel of packed weights.
template <class T> constexpr int64_t PANEL = TC_PANEL * 4 / sizeof(T);

// A block of a logical matrix, and row-major memory for it. `column` is a multiple of W, and each row of the memory has
// room for whole vectors. `tap` is the position in a convolution's window.
template <class T> struct Block {
  int64_t batch, tap, row, rows, column, columns;
  T* data;
  int64_t stride;
  T* second;  // in an epilogue, the second product of a pair
};
template <class T> using BlockFunction = void (*)(const Args&, const Block<T>&);
template <class T> using Address = const T* (*)(const Args&, int64_t batch);

// The right operand: packed at build time, or filled as [depth][column], or as [column][depth] if `transposed`.
template <class T> struct Weights {
  Address<T> packed;
  BlockFunction<T> fill;
  bool transposed;
};

template <class T> struct Product {
  int64_t batches, rows, columns, taps, depth;
  Address<T> left;  // if the left operand can be read where it is, `left_stride` apart; else it is filled
  int64_t left_stride;
  BlockFunction<T> fill_left;
  int products;
  Weights<T> right[2];
  BlockFunction<T> finish;
};

template <class T> struct Attention {
  int64_t batches, queries, keys, depth, width;
  T scale;
  bool causal;
  BlockFunction<T> fill_queries, fill_keys, fill_values, add_bias, finish;
};

template <class T> void multiply(const Args& args, const Product<T>& product);
template <class T> void attend(const Args& args, const Attention<T>& attention);

// A product that is a 3x3 convolution of stride 1 over images of this size, with packed weights and a filled input.
void convolve_3x3(const Args& args, const Product<float>& product, int64_t height, int64_t width);

// Units of work, in blocks whose units share preparation. Workers claim long runs first, so that each keeps its block
// and its prefetch, and short ones last, so that all end together.
struct Units {
  int64_t per_block, count, workers, next = 0;
  Units(int64_t count, int64_t per_block, int64_t threads)
      : per_block(per_block), count(count), workers(smaller(threads, count)) {}

  bool claim(int64_t& first, int64_t& last) {
    first = __atomic_load_n(&next, __ATOMIC_RELAXED);
    do {
      if (first >= count) return false;
      last = workers == 1 ? count : first + larger((count - first) / (2 * workers), 1);
      if (last - first > per_block) last -= last % per_block;
    } while (!__atomic_compare_exchange_n(&next, &first, last, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return true;
  }
};

// c (+)= a b, for one panel b[depth][PANEL]. Whole vectors of c are written. `upcoming` is memory to prefetch meanwhile,
// as large as this part of b.
template <class T>
void multiply_panel(const T* a, int64_t a_stride, const T* b, T* c, int64_t c_stride, int64_t rows, int64_t columns,
                    int64_t depth, bool accumulate, const T* upcoming);

// Turns from[PANEL][depth] into to[depth][PANEL], in whole squares of W; missing rows become zeros.
template <class T> void transpose_panel(const T* from, int64_t stride, int64_t rows, int64_t depth, T* to);

}  // namespace tc
