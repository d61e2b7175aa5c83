// The host's monotonic clock.
#pragma once
#include <stdint.h>
#include <time.h>

namespace tc {

inline int64_t now_nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
}

}  // namespace tc
