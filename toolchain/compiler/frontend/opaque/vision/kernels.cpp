// The CPU's side of ops/vision.py, which says what the tensors hold. They are all float32, or all float64.
#include <math.h>

#include "tc_operator.h"

namespace {

template <class T>
T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
void suppress(const T* __restrict boxes, int32_t* __restrict dropped, int64_t count, double threshold) {
  const T *x1 = boxes, *y1 = x1 + count, *x2 = y1 + count, *y2 = x2 + count;
  T limit = static_cast<T>(threshold);  // the greatest that is not above it, since torchvision compares in float64
  if (limit > threshold) limit = nextafterf(static_cast<float>(limit), -INFINITY);
  for (int64_t i = 0; i < count; ++i) {
    if (dropped[i]) continue;
    const T left = x1[i], top = y1[i], right = x2[i], bottom = y2[i], area = (right - left) * (bottom - top);
    for (int64_t j = i + 1; j < count; ++j) {
      const T width = larger<T>(0, smaller(right, x2[j]) - larger(left, x1[j]));
      const T height = larger<T>(0, smaller(bottom, y2[j]) - larger(top, y1[j]));
      const T shared = width * height;
      dropped[j] |= shared / (area + (x2[j] - x1[j]) * (y2[j] - y1[j]) - shared) > limit;
    }
  }
}

// Where a region's bins and samples lie along one dimension of the image.
template <class T>
struct Axis {
  T start, bin;
  int64_t samples, extent;

  // Finds the two pixels around a sample and the weight of the second. Returns false if it is outside the image.
  bool locate(int64_t number, int64_t sample, int64_t& low, int64_t& high, T& weight) const {
    T at = start + number * bin + (sample + T(0.5)) * bin / samples;
    if (!(at >= -1 && at <= extent)) return false;
    at = smaller<T>(larger<T>(at, 0), extent - 1);
    low = smaller(static_cast<int64_t>(at), extent - 1);
    high = smaller(low + 1, extent - 1);
    weight = at - low;
    return true;
  }
};

template <class T>
Axis<T> axis_of(const tc_operator_call* call, T first, T last, int64_t bins, int64_t extent) {
  constexpr T kMostSamples = 1 << 15;
  const T scale = static_cast<T>(tc_real_argument(call, 2));
  const int64_t ratio = tc_integer_argument(call, 3), aligned = tc_integer_argument(call, 4);
  const T shift = aligned ? 0.5 : 0, start = first * scale - shift, length = last * scale - shift - start;
  const T bin = (aligned ? length : larger<T>(length, 1)) / bins;
  const T adaptive = bin == bin ? ceil(larger(smaller(bin, kMostSamples), -kMostSamples)) : 0;
  return {start, bin, ratio > 0 ? ratio : static_cast<int64_t>(adaptive), extent};
}

// Fills one row of bins of one region.
template <class T, bool ChannelsLast>
void align_row(void* context, int64_t task) {
  const auto* call = static_cast<const tc_operator_call*>(context);
  const tc_tensor &images = *tc_tensor_argument(call, 0), &regions = *tc_tensor_argument(call, 1);
  const tc_tensor& result = call->results[0];
  const int64_t rows = result.shape[1], columns = result.shape[2], channels = result.shape[3];
  constexpr int kY = ChannelsLast ? 1 : 2, kX = kY + 1;
  const int64_t channel_step = ChannelsLast ? 1 : images.strides[1];
  auto region = [&](int k) {
    return static_cast<const T*>(regions.data)[task / rows * regions.strides[0] + k * regions.strides[1]];
  };
  const Axis<T> y = axis_of(call, region(2), region(4), rows, images.shape[kY]);
  const Axis<T> x = axis_of(call, region(1), region(3), columns, images.shape[kX]);
  const int64_t number = region(0) > 0 && region(0) < images.shape[0] ? static_cast<int64_t>(region(0)) : 0;
  const T* image = static_cast<const T*>(images.data) + number * images.strides[0];
  T* const row = static_cast<T*>(result.data) + task * columns * channels;
  for (int64_t k = 0; k < columns * channels; ++k) row[k] = 0;
  for (int64_t i = 0; i < y.samples; ++i) {
    int64_t top, bottom, left, right;
    T down, across;
    if (!y.locate(task % rows, i, top, bottom, down)) continue;
    const T *upper = image + top * images.strides[kY], *lower = image + bottom * images.strides[kY];
    for (int64_t column = 0; column < columns; ++column) {
      T* __restrict sums = row + column * channels;
      for (int64_t j = 0; j < x.samples; ++j) {
        if (!x.locate(column, j, left, right, across)) continue;
        for (int64_t c = 0; c < channels; ++c) {
          const int64_t first = left * images.strides[kX] + c * channel_step;
          const int64_t second = right * images.strides[kX] + c * channel_step;
          sums[c] += (1 - down) * (1 - across) * upper[first] + (1 - down) * across * upper[second] +
                     down * (1 - across) * lower[first] + down * across * lower[second];
        }
      }
    }
  }
  const T count = larger<int64_t>(y.samples * x.samples, 1);
  for (int64_t k = 0; k < columns * channels; ++k) row[k] /= count;
}

template <class T>
tc_operator_task* row_task(bool channels_last) {
  return channels_last ? align_row<T, true> : align_row<T, false>;
}

// (boxes, dropped, threshold)
int32_t nms(const tc_operator_call* call) {
  const tc_tensor& boxes = *tc_tensor_argument(call, 0);
  auto* dropped = static_cast<int32_t*>(tc_tensor_argument(call, 1)->data);
  if (boxes.dtype == TC_FLOAT32) {
    suppress(static_cast<const float*>(boxes.data), dropped, boxes.shape[1], tc_real_argument(call, 2));
  } else {
    suppress(static_cast<const double*>(boxes.data), dropped, boxes.shape[1], tc_real_argument(call, 2));
  }
  return 0;
}

// (images, regions, scale, sampling ratio, aligned, channels last)
int32_t roi_align(const tc_operator_call* call) {
  const tc_tensor& result = call->results[0];
  const bool is_last = tc_integer_argument(call, 5);
  tc_operator_task* const task = result.dtype == TC_FLOAT32 ? row_task<float>(is_last) : row_task<double>(is_last);
  call->parallel(call, result.shape[0] * result.shape[1], task, const_cast<tc_operator_call*>(call));
  return 0;
}

}  // namespace
