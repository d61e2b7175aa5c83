// A radix sort from the lowest digit up, and selection by a threshold where few elements are wanted.
#include "sort.h"

namespace tc::kernels {
namespace {

constexpr int64_t FEW = 40;  // elements, which insertion sorts faster
constexpr int WIDEST_DIGIT = 11;

// Sorts `items` stably by their `width` bits from bit `first` up. Returns `items` or `spare`, whichever holds the
// result.
uint64_t* radix_sort(uint64_t* items, uint64_t* spare, int64_t count, int first, int width) {
  if (width == 0) return items;
  const int digits = ceil_div(width, count < 4096 ? 8 : WIDEST_DIGIT), bits = ceil_div(width, digits);
  const uint64_t mask = (uint64_t(1) << bits) - 1;
  int64_t places[1 << WIDEST_DIGIT], next[1 << WIDEST_DIGIT];
  __builtin_memset(next, 0, (mask + 1) * sizeof *next);
  for (int64_t i = 0; i < count; ++i) ++next[items[i] >> first & mask];
  for (int digit = 0; digit < digits; ++digit) {
    for (uint64_t value = 0, total = 0; value <= mask; ++value)
      places[value] = total, total += next[value], next[value] = 0;
    const int shift = first + digit * bits, following = smaller(shift + bits, 63);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t item = items[i];
      spare[places[item >> shift & mask]++] = item;
      ++next[item >> following & mask];
    }
    uint64_t* const sorted = spare;
    spare = items;
    items = sorted;
  }
  return items;
}

// Keeps the positions of the least `kept` keys in order.
void insertion_sort(const uint64_t* keys, int64_t count, int64_t kept, int64_t* order) {
  for (int64_t i = 0, held = 0; i < count; ++i) {
    if (held == kept && keys[order[held - 1]] <= keys[i]) continue;
    int64_t place = held < kept ? held++ : held - 1;
    for (; place > 0 && keys[order[place - 1]] > keys[i]; --place) order[place] = order[place - 1];
    order[place] = i;
  }
}

// Each item that is sorted holds a position in its low bits, and above it as many of a key's bits as fit. Bits in which
// all keys agree are left out.
void sort_all(const uint64_t* keys, int64_t count, int64_t* order, int64_t* spare) {
  if (count <= FEW) return insertion_sort(keys, count, count, order);
  uint64_t least = keys[0], greatest = keys[0], differing = 0;
  for (int64_t i = 0; i < count; ++i) {
    least = keys[i] < least ? keys[i] : least;
    greatest = keys[i] > greatest ? keys[i] : greatest;
    differing |= keys[i] ^ keys[0];
  }
  const int position_bits = 64 - __builtin_clzll(count - 1), room = 64 - position_bits;
  const int end = differing ? 64 - __builtin_clzll(greatest - least) : 0;
  const uint64_t positions = (uint64_t(1) << position_bits) - 1;
  uint64_t *items = (uint64_t*)order, *other = (uint64_t*)spare;
  const int lowest = differing ? __builtin_ctzll(differing) : 0;
  for (int first = lowest; first == lowest || first < end; first += room) {
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t position = first == lowest ? i : items[i] & positions;
      items[i] = (keys[position] - least) >> first << position_bits | position;
    }
    if (radix_sort(items, other, count, position_bits, smaller(room, end - first)) != items) {
      uint64_t* const sorted = other;
      other = items;
      items = sorted;
    }
  }
  for (int64_t i = 0; i < count; ++i) order[i] = items[i] & positions;
}

// Keys under the threshold gather at the front of `keys`. Whenever `capacity` have, the least `wanted` of them stay,
// and the greatest of those is the new threshold.
void select_least(uint64_t* keys, int64_t count, int64_t wanted, int64_t capacity, int64_t* order, int64_t* spare) {
  int64_t *positions = spare, *ranks = spare + capacity, *room = ranks + capacity, held = capacity;
  auto keep_least = [&] {
    sort_all(keys, held, ranks, room);
    for (int64_t i = 0; i < wanted; ++i) order[i] = positions[ranks[i]], room[i] = keys[ranks[i]];
    for (int64_t i = 0; i < wanted; ++i) positions[i] = order[i], keys[i] = room[i];
    held = wanted;
    return keys[wanted - 1];
  };
  for (int64_t i = 0; i < capacity; ++i) positions[i] = i;
  uint64_t threshold = keep_least();
  for (int64_t start = capacity; start < count; start += W) {
    bool any = start + W > count;
    if (!any) TC_EACH_LANE any |= keys[start + l] < threshold;
    if (!any) continue;
    for (int64_t i = start; i < smaller(start + W, count); ++i) {
      keys[held] = keys[i], positions[held] = i;
      held += keys[i] < threshold;
      if (held == capacity) threshold = keep_least();
    }
  }
  keep_least();
}

}  // namespace

void rank_keys(uint64_t* keys, int64_t count, int64_t wanted, int64_t* order, int64_t* spare) {
  if (wanted <= 0) return;
  if (wanted <= FEW / 2 && count <= 100 * FEW) return insertion_sort(keys, count, wanted, order);
  const int64_t capacity = larger(2 * wanted, FEW);
  if (3 * capacity <= count) return select_least(keys, count, wanted, capacity, order, spare);
  sort_all(keys, count, order, spare);
}

}  // namespace tc::kernels
