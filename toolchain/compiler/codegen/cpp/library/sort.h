// Sorting. Elements of every type become unsigned keys with the same order, so one routine serves all.
#pragma once
#include "vector.h"

namespace tc::kernels {

template <class V>
TC_INLINE vu64 sort_key(V x, bool descending) {
  constexpr uint64_t top = uint64_t(1) << 63;
  vu64 key;
  if constexpr (lane<V>(0.5) != 0) {
    vf64 wide = convert<vf64>(x) + 0.0;  // makes -0 equal to 0
    key = bits<vu64>(wide);
    key = wide != wide ? ~vu64{} : wide < 0 ? ~key : key | top;
  } else {
    key = convert<vu64>(x) ^ (is_signed<lane<V>> ? top : 0);
  }
  return descending ? ~key : key;
}

// Writes to `order` the positions of the `count` keys from least to greatest, equal keys by position. Only the first
// `wanted` are certain to be right. `spare` has room for `count` positions.
void rank_keys(const uint64_t* keys, int64_t count, int64_t wanted, int64_t* order, int64_t* spare);

}  // namespace tc::kernels
