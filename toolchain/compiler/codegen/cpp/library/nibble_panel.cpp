// Products of rounded rows with one panel of 4-bit weights, in groups of 32 that have an int8 scale.
//
// A group's sum is exact in integers, and is then scaled into float. A nibble is at most 15, so x86 can add a whole
// group in 16-bit lanes. Nibbles are stored 8 above their codes, which each row's `excess` takes off again.
#include "bytes.h"
#include "tile.h"

namespace tc::kernels {
namespace {
namespace nibble_panel {

constexpr int WORDS = ROUNDED_GROUP / 4;
constexpr int GROUP_BYTES = ROUNDED_GROUP * TC_PANEL / 2;
constexpr int64_t PART = 16384 / (2 * GROUP_BYTES);  // groups that are unpacked at a time, for the first-level cache
constexpr int64_t STREAM_AHEAD = 4096;

// A group of one panel, unpacked so that several tiles can share the work.
struct Unpacked {
  vi32 words[WORDS][VECTORS], scales[VECTORS];
};

template <Bytes Method>
TC_INLINE vi32 scale_words(const int8_t* scales) {
  const vi32 scale = widen(load(scales));
  return Method == Bytes::kShort ? (scale & 0xffff) | bits<vi32>(bits<vu32>(scale) << 16) : scale;
}

TC_INLINE vi32 nibbles(const uint8_t* group, int word, int v) {
  const vu32 both = load((const uint32_t*)group + word / 2 * TC_PANEL + v * W);
  return bits<vi32>((word % 2 ? both >> 4 : both) & 0x0f0f0f0fu);
}

struct Groups {
  const RoundedGroup* rows;
  int64_t row_stride;  // in bytes
  const void* weights;
  const int8_t* scales;  // of packed weights
  int64_t count;
  float* c;  // rows of STRIP
  const char* upcoming;
  int64_t prefetch_step;  // bytes for each group
};

// c += the rows times `count` groups of weights, which are either packed or `Unpacked`.
template <Bytes Method, int Rows, bool Packed>
void tile(const Groups& t) {
  TileRows rows(t.rows, t.row_stride);
  const char *upcoming = t.upcoming, *weights = (const char*)t.weights;
  const int8_t* scales = t.scales;
  float* c = t.c;
  const int64_t further = t.prefetch_step, count = t.count;
  for (int64_t g = 0; g < count; ++g, upcoming += further, scales += TC_PANEL) {
    TC_UNROLLED(line, (Packed ? GROUP_BYTES / 64 : 1)) __builtin_prefetch(upcoming + 64 * line, 0, 2);
    const Unpacked* const unpacked = (const Unpacked*)weights;
    vi32 sum[Rows][VECTORS];
    TC_UNROLLED(r, Rows) TC_UNROLLED(v, VECTORS) sum[r][v] = rows.word(r, __builtin_offsetof(RoundedGroup, excess));
    TC_UNROLLED(k, WORDS) {
      vi32 column[VECTORS];
      TC_UNROLLED(v, VECTORS) column[v] = Packed ? nibbles((const uint8_t*)weights, k, v) : unpacked->words[k][v];
      TC_UNROLLED(r, Rows) {
        const vi32 codes = rows.word(r, 4 * k);
        TC_UNROLLED(v, VECTORS) add_bytes<Method>(sum[r][v], column[v], codes);
      }
    }
    __asm__ volatile("" : "+r"(c));  // or GCC would keep a second copy of the totals on the stack
    vi32 scale[VECTORS];
    TC_UNROLLED(v, VECTORS) scale[v] = Packed ? scale_words<Method>(scales + v * W) : unpacked->scales[v];
    TC_UNROLLED(r, Rows) {
      const vf32 step = bits<vf32>(rows.word(r, __builtin_offsetof(RoundedGroup, scale)));
      TC_UNROLLED(v, VECTORS) {
        float* const place = c + r * STRIP + v * W;
        vf32 total = load(place);
        multiply_add(total, convert<vf32>(scaled_sum<Method>(sum[r][v], scale[v])), step);
        store(place, total);
      }
    }
    rows.advance(sizeof(RoundedGroup)), weights += Packed ? GROUP_BYTES : sizeof(Unpacked);
  }
}

template <Bytes Method, bool Packed>
constexpr void (*BY_HEIGHT[])(const Groups&) = {tile<Method, 1, Packed>, tile<Method, 2, Packed>,
                                                tile<Method, 3, Packed>, tile<Method, 4, Packed>,
                                                tile<Method, 5, false>,  tile<Method, 6, false>};

template <Bytes Method>
void unpack(const uint8_t* codes, const int8_t* scales, int64_t count, Unpacked* __restrict to) {
  for (int64_t g = 0; g < count; ++g, codes += GROUP_BYTES, scales += TC_PANEL) {
    TC_UNROLLED(k, WORDS) TC_UNROLLED(v, VECTORS) to[g].words[k][v] = nibbles(codes, k, v);
    TC_UNROLLED(v, VECTORS) to[g].scales[v] = scale_words<Method>(scales + v * W);
  }
}

template <Bytes Method>
void multiply(const Panel<float>& p, const int8_t* scales, Unpacked* room) {
  const int64_t groups = ceil_div(p.depth, ROUNDED_GROUP), stride = p.a_stride * sizeof(float);
  const RoundedGroup* const rows = (const RoundedGroup*)p.a;
  const uint8_t* const codes = (const uint8_t*)p.b;
  for (int64_t r = 0; r < p.rows; ++r) TC_UNROLLED(v, VECTORS) store(p.c + r * STRIP + v * W, vf32{});
  if (p.rows <= 4) {
    __builtin_prefetch(scales + STREAM_AHEAD / 8, 0, 2);
    BY_HEIGHT<Method, true>[p.rows - 1](
        {rows, stride, codes, scales, groups, p.c, (const char*)codes + STREAM_AHEAD, GROUP_BYTES});
    if (p.finish) p.finish(*p.args, *p.block);
    return;
  }
  const int64_t parts = ceil_div(groups, PART), tiles = ceil_div(p.rows, TILE_ROWS);
  for (int64_t which = 0; which < parts; ++which) {
    const Share part(groups, parts, which);
    unpack<Method>(codes + part.first * GROUP_BYTES, scales + part.first * TC_PANEL, part.count, room);
    const char* const upcoming = (const char*)codes + (part.first + part.count) * GROUP_BYTES;
    const int64_t step = smaller(ceil_div(GROUP_BYTES, tiles), 64);
    const bool is_last = which + 1 == parts;
    for_each_tile<TILE_ROWS>(p, is_last ? p.finish : nullptr, [&](int64_t number, int64_t first, int64_t height) {
      const RoundedGroup* const own = (const RoundedGroup*)((const char*)rows + first * stride) + part.first;
      BY_HEIGHT<Method, false>[height - 1](
          {own, stride, room, nullptr, part.count, p.c + first * STRIP, upcoming + number * step * part.count, step});
    });
  }
}

constexpr int GROUP_VECTORS = ROUNDED_GROUP / W;

TC_INLINE vi32 larger_lanes(vi32 a, vi32 b) { return a > b ? a : b; }

TC_INLINE float group_scale(const float* group) {
  vi32 largest = {};  // the bits of magnitudes order as they do, and a NaN's come last
  TC_UNROLLED(i, GROUP_VECTORS) largest = larger_lanes(largest, bits<vi32>(magnitude(load(group + i * W))));
  const float reach = bits<float>(across_lanes(largest, larger_lanes)[0]) * (1.0f / 127);
  return reach < 0x1p-126f ? 0x1p-126f : reach;
}

TC_INLINE void store_codes(const float* group, RoundedGroup& to) {
  const float inverse = 1 / to.scale;
  // The addition leaves the nearest whole number in the low bits.
  TC_UNROLLED(i, GROUP_VECTORS)
  store((uint8_t*)to.words + i * W, low_bytes(bits<vi32>(load(group + i * W) * inverse + 0x1.8p23f)));
}

// With short sums, the low half of a lane adds up the first two bytes of each word, and the high half the others.
template <Bytes Method>
TC_INLINE int32_t excess_of(const RoundedGroup& group) {
  typedef vector_of<int16_t, 8>::type Pairs;
  typedef vector_of<uint16_t, 8>::type UnsignedPairs;
  typedef vector_of<int32_t, 4>::type Words;
  Pairs sums = {};
  TC_UNROLLED(half, 2) {
    Pairs bytes;
    __builtin_memcpy(&bytes, group.words + 4 * half, sizeof bytes);
    sums += (bytes >> 8) + (bits<Pairs>(bits<UnsignedPairs>(bytes) << 8) >> 8);
  }
  Words words = bits<Words>(sums);
  words = bits<Words>(sums += bits<Pairs>(Words{words[2], words[3], words[0], words[1]}));
  sums = (sums + bits<Pairs>(Words{words[1], words[0], words[3], words[2]})) * -8;
  return Method == Bytes::kShort ? bits<Words>(sums)[0] : sums[0] + sums[1];
}

// Each step has a loop of its own, so that the processor can overlap the groups' long chains of dependent instructions.
template <Bytes Method>
void round_groups(const float* from, int64_t count, RoundedGroup* to) {
  for (int64_t g = 0; g < count; ++g) to[g].scale = group_scale(from + g * ROUNDED_GROUP);
  for (int64_t g = 0; g < count; ++g) store_codes(from + g * ROUNDED_GROUP, to[g]);
  for (int64_t g = 0; g < count; ++g) to[g].excess = excess_of<Method>(to[g]);
}

template <Bytes Method>
void round_row(const float* from, int64_t depth, RoundedGroup* to) {
  const int64_t whole = depth / ROUNDED_GROUP, rest = depth % ROUNDED_GROUP;
  round_groups<Method>(from, whole, to);
  if (!rest) return;
  float last[ROUNDED_GROUP] = {};
  __builtin_memcpy(last, from + depth - rest, rest * sizeof(float));
  round_groups<Method>(last, 1, to + whole);
}

}  // namespace nibble_panel
}  // namespace

void round_row(const float* from, int64_t depth, RoundedGroup* to) {
  with_best_method<Bytes::kShort>(
      [&](auto chosen) { nibble_panel::round_row<decltype(chosen)::method>(from, depth, to); });
}

void multiply_nibbles(const Panel<float>& panel, const GroupScales& groups, float* room) {
  with_best_method<Bytes::kShort>([&](auto chosen) {
    nibble_panel::multiply<decltype(chosen)::method>(panel, (const int8_t*)groups.scales,
                                                     (nibble_panel::Unpacked*)room);
  });
}

}  // namespace tc::kernels
