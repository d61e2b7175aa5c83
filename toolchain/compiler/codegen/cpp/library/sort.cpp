#include "sort.h"

namespace tc::kernels {
namespace {

constexpr int64_t RUN = 16, FEW = 64;

// Sorts the positions `from` to `to`, keeping the best `kept`, by insertion.
void insert_all(const uint64_t* keys, int64_t from, int64_t to, int64_t kept, int64_t* order) {
  for (int64_t i = from, held = 0; i < to; ++i) {
    if (held == kept && keys[order[held - 1]] <= keys[i]) continue;
    int64_t place = held < kept ? held++ : held - 1;
    for (; place > 0 && keys[order[place - 1]] > keys[i]; --place) order[place] = order[place - 1];
    order[place] = i;
  }
}

}  // namespace

void rank_keys(const uint64_t* keys, int64_t count, int64_t wanted, int64_t* order, int64_t* spare) {
  if (wanted <= 0) return;
  if (wanted <= FEW) return insert_all(keys, 0, count, wanted, order);
  for (int64_t i = 0; i < count; i += RUN) insert_all(keys, i, smaller(i + RUN, count), RUN, order + i);
  int64_t *from = order, *to = spare;
  for (int64_t run = RUN; run < count; run *= 2) {
    for (int64_t start = 0; start < count; start += 2 * run) {
      int64_t middle = smaller(start + run, count), end = smaller(start + 2 * run, count), i = start, j = middle;
      for (int64_t k = start; k < end; ++k)
        to[k] = j == end || (i < middle && keys[from[i]] <= keys[from[j]]) ? from[i++] : from[j++];
    }
    int64_t* merged = to;
    to = from;
    from = merged;
  }
  if (from != order) __builtin_memcpy(order, from, count * sizeof *order);
}

}  // namespace tc::kernels
