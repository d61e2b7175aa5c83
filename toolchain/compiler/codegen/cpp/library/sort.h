// Sorting. Elements of every type become unsigned keys with the same order, so one routine serves all.
#pragma once
#include "integers.h"

namespace tc::kernels {

// The key of an element of up to 32 bits has its upper half clear.
template <class V>
TC_INLINE vu64 sort_key(V x, bool descending) {
  constexpr bool wide = sizeof(lane<V>) == 8;
  typedef typename vector_of<decltype(+lane<V>{})>::type Promoted;
  typedef decltype(Promoted{} < Promoted{}) Bits;
  constexpr auto top = lane<Bits>(uint64_t(1) << (wide ? 63 : 31));
  Bits key;
  if constexpr (lane<V>(0.5) != 0) {
    key = bits<Bits>(x);
    key = x != x ? ~Bits{} : (key < 0 ? top - key : key) ^ top;  // both zeros get the same key
  } else {
    key = bits<Bits>(convert<Promoted>(x)) ^ (is_signed<lane<Promoted>> ? top : 0);
  }
  if (descending) key = ~key;
  if constexpr (wide)
    return bits<vu64>(key);
  else
    return convert<vu64>(bits<vu32>(key));
}

// Writes to `order` the positions of the `count` keys from least to greatest, equal keys by position. Only the first
// `wanted` are certain to be right. `spare` has room for `count` numbers, and the keys are overwritten.
void rank_keys(uint64_t* keys, int64_t count, int64_t wanted, int64_t* order, int64_t* spare);

}  // namespace tc::kernels
