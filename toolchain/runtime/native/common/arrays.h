// Arrays on the heap, for code that has only the C library.
#pragma once
#include <stdlib.h>

#include "common/program.h"

namespace tc {

// Points `array` at `count` elements that are all zeros, even if `count` is 0. Release it with `free`.
template <class T>
bool allocate_zeros(T*& array, size_t count, tc_error* error) {
  array = static_cast<T*>(calloc(count > 0 ? count : 1, sizeof(T)));
  return array || fail(error, TC_ERROR_MEMORY, "out of memory");
}

}  // namespace tc
