// Products of floats with one panel of codes of TC_BITS bits, whose groups have scales and perhaps shifts.
//
// One row decodes the weights in its registers. Several rows share one decoded copy.
#include "tile.h"

namespace tc::kernels {
namespace {
namespace scaled_panel {

constexpr int64_t STREAM_AHEAD = 4096;

TC_INLINE vf32 parameter(const void* panel, Element type, int64_t at) {
  if (type == Element::kInt8) return widened((const int8_t*)panel + at);
  if (type == Element::kBfloat16) return widened((const bfloat16*)panel + at);
  return type == Element::kFloat16 ? widened((const float16*)panel + at) : widened((const float*)panel + at);
}

// Calls `use(k, j, v, weights)` for each vector `v` of the steps from `first` up to `stop`, and for the padding of the
// last word. `j` is the step's place in its word.
template <int Bits, class Use>
TC_INLINE void for_each_weight(const void* codes, const GroupScales& g, int64_t first, int64_t stop, const Use& use) {
  constexpr int STEPS = 32 / Bits;
  for (int64_t k = first, group = first / g.steps; k < stop; ++group) {
    vf32 scale[VECTORS], offset[VECTORS];
    TC_UNROLLED(v, VECTORS) {
      scale[v] = parameter(g.scales, g.scale_type, group * TC_PANEL + v * W);
      offset[v] = g.shifts ? parameter(g.shifts, g.shift_type, group * TC_PANEL + v * W) : vf32{};
      if (g.shifts_are_zeros) offset[v] *= -scale[v];
    }
    for (const int64_t end = smaller(stop, (group + 1) * g.steps); k < end; k += STEPS) {
      const uint32_t* const words = (const uint32_t*)codes + k / STEPS * TC_PANEL;
      TC_UNROLLED(line, (TC_PANEL + 15) / 16) __builtin_prefetch((const char*)(words + 16 * line) + STREAM_AHEAD, 0, 2);
      TC_UNROLLED(v, VECTORS) {
        const vu32 word = load(words + v * W) ^ (Bits == 4 ? 0x88888888u : 0);
        TC_UNROLLED(j, STEPS) {
          const int lowest_bit = j % 4 * 8 + j / 4 * 4;
          const vi32 code = bits<vi32>(word << (32 - Bits - lowest_bit)) >> (32 - Bits);
          use(k + j, j, v, convert<vf32>(code) * scale[v] + offset[v]);
        }
      }
    }
  }
}

template <int Bits>
void multiply_row(const Panel<float>& p, const GroupScales& groups) {
  constexpr int CHAINS = 8 / VECTORS;  // of additions, which hide each other's latency
  vf32 sum[VECTORS][CHAINS] = {};
  const float* const a = p.a;
  for_each_weight<Bits>(p.b, groups, 0, p.depth,
                        [&](int64_t k, int j, int v, vf32 weights) __attribute__((always_inline)) {
                          multiply_add(sum[v][j % CHAINS], splat<vf32>(a[k]), weights);
                        });
  TC_UNROLLED(v, VECTORS) {
    TC_UNROLLED(chain, CHAINS - 1) sum[v][0] += sum[v][chain + 1];
    store(p.c + v * W, sum[v][0]);
  }
  if (p.finish) p.finish(*p.args, *p.block);
}

}  // namespace scaled_panel
}  // namespace

template <int Bits>
void multiply_scaled_panel(const Panel<float>& p, const GroupScales& groups, float* room) {
  using namespace scaled_panel;
  if (p.rows == 1 && p.depth % 8 == 0) return multiply_row<Bits>(p, groups);
  for (int64_t first = 0; first < p.depth; first += TC_DEPTH) {
    const int64_t stop = smaller(first + TC_DEPTH, p.depth);
    for_each_weight<Bits>(p.b, groups, first, stop,
                          [=](int64_t k, int, int v, vf32 weights) __attribute__((always_inline)) {
                            store(room + (k - first) * TC_PANEL + v * W, weights);
                          });
    Panel<float> part = p;
    part.a += first, part.b = room, part.depth = stop - first, part.accumulate = first > 0;
    part.finish = stop == p.depth ? p.finish : nullptr;
    multiply_panel(part);
  }
}

template void multiply_scaled_panel<TC_BITS>(const Panel<float>&, const GroupScales&, float*);

}  // namespace tc::kernels
