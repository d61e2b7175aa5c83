// Factorisations and triangular solves of one block, for element type TC_REAL. Lanes run along the rows.
#include "matrix.h"

namespace tc::kernels {
namespace {
namespace factor {

typedef TC_REAL Real;
typedef vec<Real> Vector;

struct Matrix {
  Real* data;
  int64_t rows, columns, stride;
  Real* operator[](int64_t row) const { return data + row * stride; }
};

// row -= factor * other, in the columns from `first` up to `end`.
TC_INLINE void subtract(Real* row, Real factor, const Real* other, int64_t first, int64_t end) {
  typedef Real Pair __attribute__((vector_size(32), aligned(sizeof(Real)), may_alias));
  constexpr int64_t STEP = sizeof(Pair) / sizeof(Real);
  for (; first + STEP <= end; first += STEP) *(Pair*)(row + first) -= factor * *(const Pair*)(other + first);
  for (; first < end; ++first) row[first] -= factor * other[first];
}

// The unused upper triangle holds each finished column as a row.
void cholesky(const Matrix& a) {
  for (int64_t k = 0; k < a.rows; ++k) {
    const Real scale = 1 / __builtin_sqrt(a[k][k]);
    for (int64_t i = k; i < a.rows; ++i) a[k][i] = a[i][k] *= scale;
    for (int64_t i = k + 1; i < a.rows; ++i) subtract(a[i], a[i][k], a[k], k + 1, i + 1);
    for (int64_t i = k + 1; i < a.rows; ++i) a[k][i] = 0;
  }
}

void lu(const Matrix& a) {
  const int64_t columns = a.columns - 2;
  for (int64_t i = 0; i < a.rows; ++i) a[i][columns] = i;
  for (int64_t k = 0; k < smaller(a.rows, columns); ++k) {
    int64_t best = k;
    Real largest = __builtin_fabs(a[k][k]);
    for (int64_t i = k + 1; i < a.rows; ++i) {
      const Real size = __builtin_fabs(a[i][k]);
      if (beats<true>(size, largest)) best = i, largest = size;
    }
    for (int64_t j = 0; j < a.stride; j += W) {
      const Vector displaced = load(a[k] + j);
      store(a[k] + j, load(a[best] + j));
      store(a[best] + j, displaced);
    }
    a[k][columns + 1] = best;
    const Real pivot = a[k][k];
    for (int64_t i = k + 1; i < a.rows; ++i) {
      if (pivot != 0) a[i][k] /= pivot;
      subtract(a[i], a[i][k], a[k], k + 1, columns);
    }
  }
}

void solve(const Matrix& a, const Matrix& x, bool upper, bool unit) {
  for (int64_t step = 0; step < x.rows; ++step) {
    const int64_t i = upper ? x.rows - 1 - step : step, first = upper ? i + 1 : 0;
    if (x.columns == 1) {
      Real rest = x[i][0];
      for (int64_t k = first; k < first + step; ++k) rest -= a[i][k] * x[k][0];
      x[i][0] = unit ? rest : rest / a[i][i];
      continue;
    }
    for (int64_t j = 0; j < x.columns; j += W) {
      Vector even = load(x[i] + j), odd = {};
      int64_t k = first;
      for (; k + 1 < first + step; k += 2) even -= a[i][k] * load(x[k] + j), odd += a[i][k + 1] * load(x[k + 1] + j);
      if (k < first + step) even -= a[i][k] * load(x[k] + j);
      store(x[i] + j, unit ? even - odd : (even - odd) / a[i][i]);
    }
  }
}

}  // namespace factor
}  // namespace

template <class T>
void factorize(const Args& args, const Factorization<T>& f) {
  using namespace factor;
  const int64_t width = f.fill_triangle ? STRIP : f.columns, strips = ceil_div(f.columns, width);
  const int64_t stride = round_up(smaller(width, f.columns), W),
                triangle_stride = f.fill_triangle ? round_up(f.rows, W) : 0;
  const double cost = 500 + 2.0 * f.rows * stride * smaller(f.rows, 32);
  for_each_unit(args.cpu, f.batches * strips, cost, [&](int64_t unit, void* scratch) {
    Scratch memory(args.cpu, scratch, f.rows * (stride + triangle_stride) * sizeof(T));
    if (!memory.data) return;
    const int64_t batch = unit / strips, column = unit % strips * width;
    const Matrix x{(T*)memory.data, f.rows, smaller(width, f.columns - column), stride};
    const Block<T> block{batch, 0, 0, x.rows, column, x.columns, x.data, stride};
    f.fill(args, block);
    if (f.method == Method::kCholesky) {
      cholesky(x);
    } else if (f.method == Method::kLu) {
      lu(x);
    } else {
      const Matrix a{x[f.rows], f.rows, f.rows, triangle_stride};
      f.fill_triangle(args, {batch, 0, 0, a.rows, 0, a.columns, a.data, a.stride});
      solve(a, x, f.method == Method::kSolveUpper, f.unit);
    }
    f.finish(args, block);
  });
}

template void factorize(const Args&, const Factorization<TC_REAL>&);

}  // namespace tc::kernels
