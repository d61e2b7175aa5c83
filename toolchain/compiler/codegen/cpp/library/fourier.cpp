// Fourier transforms for element type TC_REAL, by recursive decimation in time. Each lane holds one signal, so a
// butterfly needs no shuffle. A real signal of even length is transformed as a complex one of half the length.
#include "matrix.h"

namespace tc::kernels {
namespace {
namespace fourier {

typedef TC_REAL Real;
typedef vec<Real> Vector;
constexpr int LARGEST_RADIX = 13;

template <class V>
struct Complex {
  V re, im;
  Complex operator+(const Complex& b) const { return {re + b.re, im + b.im}; }
  Complex operator-(const Complex& b) const { return {re - b.re, im - b.im}; }
  Complex operator*(const Complex<Real>& b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
  Complex conjugate() const { return {re, -im}; }
  Complex times_minus_i() const { return {im, -re}; }
};
typedef Complex<Vector> Point;  // of W signals
typedef Complex<Real> Root;
constexpr int64_t POINT_STRIDE = 2 * W;

// roots[k] = exp(-2 pi i k / count), as products of a coarse and a fine root in float64.
void fill_roots(Root* roots, int64_t count) {
  constexpr int64_t FINE = 32;
  const double step = -6.283185307179586476925 / count;
  double cosines[FINE], sines[FINE];
  for (int64_t j = 0; j < smaller(FINE, count); ++j) __builtin_sincos(step * j, sines + j, cosines + j);
  for (int64_t k = 0; k < count; k += FINE) {
    double c, s;
    __builtin_sincos(step * k, &s, &c);
    for (int64_t j = 0; j < smaller(FINE, count - k); ++j) {
      roots[k + j] = {Real(c * cosines[j] - s * sines[j]), Real(s * cosines[j] + c * sines[j])};
    }
  }
}

TC_INLINE void butterfly_4(Point* out, int64_t apart, Point a, Point b, Point c, Point d) {
  const Point sum = a + c, difference = a - c, odd_sum = b + d, turned = (b - d).times_minus_i();
  out[0] = sum + odd_sum;
  out[apart] = difference + turned;
  out[2 * apart] = sum - odd_sum;
  out[3 * apart] = difference - turned;
}

// The butterflies of an odd radix. Inputs that mirror each other share their multiplications.
template <int Fixed>
void odd_butterflies(Point* out, int64_t apart, int given_radix, const Root* roots, int64_t step) {
  const int radix = Fixed ? Fixed : given_radix, half = radix / 2;
  for (int64_t k = 0; k < apart; ++k, ++out) {
    Point sums[LARGEST_RADIX / 2], differences[LARGEST_RADIX / 2];
    const Point first = out[0];
    Point total = first;
    _Pragma("GCC unroll 2") for (int j = 1; j <= half; ++j) {
      const Point a = out[j * apart] * roots[j * k * step];
      const Point b = out[(radix - j) * apart] * roots[(radix - j) * k * step];
      sums[j - 1] = a + b, differences[j - 1] = a - b;
      total = total + sums[j - 1];
    }
    out[0] = total;
    _Pragma("GCC unroll 2") for (int i = 1; i <= half; ++i) {
      Point even = first, odd = {};
      _Pragma("GCC unroll 2") for (int j = 1; j <= half; ++j) {
        const Root root = roots[i * j % radix * apart * step];
        even = even + Point{sums[j - 1].re * root.re, sums[j - 1].im * root.re};
        odd = odd + Point{differences[j - 1].im * -root.im, differences[j - 1].re * root.im};
      }
      out[i * apart] = even + odd;
      out[(radix - i) * apart] = even - odd;
    }
  }
}

// The forward transform of `count` points that lie `stride` apart. `roots[step]` is the first root for this count.
void forward(Point* out, const Point* in, int64_t count, int64_t stride, const Root* roots, int64_t step) {
  if (count == 1) return void(*out = *in);
  if (count == 2) return void((out[0] = in[0] + in[stride], out[1] = in[0] - in[stride]));
  if (count == 4) return butterfly_4(out, 1, in[0], in[stride], in[2 * stride], in[3 * stride]);
  int64_t odd = count >> __builtin_ctzll(count);
  int radix = odd == 1 ? 4 : 3;
  while (count % radix) radix += 2;
  const int64_t apart = count / radix;
  for (int j = 0; j < radix; ++j) forward(out + j * apart, in + j * stride, apart, stride * radix, roots, step * radix);
  if (radix != 4) {
    return (radix == 3   ? odd_butterflies<3>
            : radix == 5 ? odd_butterflies<5>
                         : odd_butterflies<0>)(out, apart, radix, roots, step);
  }
  for (int64_t k = 0; k < apart; ++k, ++out) {
    butterfly_4(out, apart, out[0], out[apart] * roots[k * step], out[2 * apart] * roots[2 * k * step],
                out[3 * apart] * roots[3 * k * step]);
  }
}

// From the transform of (even + i odd) points to that of the real signal. `points` has room for one more.
void untangle(Point* points, int64_t half, const Root* roots) {
  points[half] = points[0];
  for (int64_t k = 0; 2 * k <= half; ++k) {
    const Point a = points[k], b = points[half - k].conjugate();
    const Point even = {(a.re + b.re) * Real(0.5), (a.im + b.im) * Real(0.5)};
    const Point odd = (a - b).times_minus_i() * Root{roots[k].re * Real(0.5), roots[k].im * Real(0.5)};
    points[half - k] = (even - odd).conjugate();
    points[k] = even + odd;
  }
}

// From half of a hermitian signal to the points whose transform is (even + i odd) points of the signal's.
void tangle(Point* points, int64_t half, const Root* roots) {
  for (int64_t k = 0; 2 * k <= half; ++k) {
    const Point a = points[k], b = points[half - k].conjugate();
    const Point even = a + b, odd = (b - a).times_minus_i() * roots[k];
    points[half - k] = (even - odd).conjugate();
    points[k] = even + odd;
  }
}

// Up to W signals of one batch. A real signal may lie with its points side by side, and `stride` is then W.
struct Signals {
  const Args& args;
  int64_t batch, first, count;
  Real* rows;  // room for a stretch of each signal's two parts, as rows

  static constexpr int64_t STRETCH = 256, ROW = STRETCH + W;

  void fill(const Transform<Real>& t, Real* to, int64_t points, int64_t stride) const {
    if (!t.fill_transposed) return t.fill(args, {batch, 0, 0, points, first, count, to, stride, to + W});
    for (int64_t at = 0; at < points; at += STRETCH, to += STRETCH * stride) {
      const int64_t here = smaller(STRETCH, points - at);
      t.fill(args, {batch, 0, first, count, at, here, rows, ROW, rows + W * ROW});
      for (int part = 0; part < (t.real ? 1 : 2); ++part)
        transpose(rows + part * W * ROW, ROW, count, here, to + part * W, stride);
    }
  }

  void finish(const Transform<Real>& t, Real* from, int64_t stride) const {
    if (!t.finish_transposed) return t.finish(args, {batch, 0, 0, t.kept, first, count, from, stride, from + W});
    for (int64_t at = 0; at < t.kept; at += STRETCH, from += STRETCH * stride) {
      const int64_t here = smaller(STRETCH, t.kept - at);
      for (int part = 0; part < (t.hermitian ? 1 : 2); ++part)
        transpose(from + part * W, stride, here, W, rows + part * W * ROW, ROW);
      t.finish(args, {batch, 0, first, count, at, here, rows, ROW, rows + W * ROW});
    }
  }
};

void conjugate(Point* points, int64_t count) {
  for (int64_t k = 0; k < count; ++k) points[k].im = -points[k].im;
}

// Fills in the second half of a hermitian signal, up to `end`.
void mirror(Point* points, int64_t length, int64_t end) {
  for (int64_t k = length / 2 + 1; k < end; ++k) points[k] = points[length - k].conjugate();
}

// An inverse transform is the conjugate of the forward transform of the conjugate.
void run(const Transform<Real>& t, const Signals& signals, Point* in, Point* out, const Root* roots) {
  const int64_t length = t.length, half = length / 2, given = t.hermitian ? half + 1 : length;
  const bool halved = length % 2 == 0 && (t.real || t.hermitian);
  signals.fill(t, (Real*)in, given, halved && t.real ? W : POINT_STRIDE);
  if (t.real && !halved) {
    for (int64_t k = 0; k < length; ++k) in[k].im = Vector{};
  }
  if (t.inverse && !t.real) conjugate(in, given);
  if (t.hermitian) {
    in[0].im = Vector{};
    if (halved) in[half].im = Vector{};
    halved ? tangle(in, half, roots) : mirror(in, length, length);
  }
  forward(out, in, halved ? half : length, 1, roots, halved ? 2 : 1);
  if (halved && t.real) {
    untangle(out, half, roots);
    mirror(out, length, t.kept);
  }
  if (t.inverse && !t.hermitian) conjugate(out, t.kept);
  signals.finish(t, (Real*)out, halved && t.hermitian ? W : POINT_STRIDE);
}

}  // namespace fourier
}  // namespace

template <class T>
void transform(const Args& args, const Transform<T>& t) {
  using namespace fourier;
  Root roots[t.length];
  fill_roots(roots, t.length);
  const int64_t groups = ceil_div(t.signals, W), points = t.length + W;
  for_each_unit(args.cpu, t.batches * groups, 20.0 * W * t.length, [&](int64_t unit, void* scratch) {
    Scratch memory(args.cpu, scratch, (2 * points + Signals::ROW + 1) * sizeof(Point));
    if (!memory.data) return;
    Point *in = (Point*)round_up((int64_t)memory.data, sizeof(Vector)), *out = in + points;
    const int64_t first = unit % groups * W;
    run(t, {args, unit / groups, first, smaller(W, t.signals - first), (T*)(out + points)}, in, out, roots);
  });
}

template void transform(const Args&, const Transform<TC_REAL>&);

}  // namespace tc::kernels
