// x86's instructions for bytes, lane by lane as Intel's manual defines them, for processors that lack them.
// This takes the place of the library's byte_instructions.h. EMULATED_DOT says whether the processor has VNNI.
#if defined(TC_LANES) && TC_LANES >= 8
#define TC_BYTE_INSTRUCTIONS_H
#define TC_X86_BYTES
#include "vector.h"

namespace tc::kernels {

template <class T>
static T part(const vi32& x, int number) {
  T value;
  __builtin_memcpy(&value, (const char*)&x + number * sizeof value, sizeof value);
  return value;
}

static int byte_product(const vi32& a, const vi32& b, int k) { return part<uint8_t>(a, k) * part<int8_t>(b, k); }

__attribute__((noinline)) static vi32 byte_pairs(const vi32& a, const vi32& b) {
  vector_of<int16_t, 2 * W>::type pairs;
  for (int k = 0; k < 2 * W; ++k)
    pairs[k] = smaller(larger(byte_product(a, b, 2 * k) + byte_product(a, b, 2 * k + 1), -32768), 32767);
  return bits<vi32>(pairs);
}

__attribute__((noinline)) static vi32 half_pairs(const vi32& a, const vi32& b) {
  vi32 pairs = {};
  for (int k = 0; k < 2 * W; ++k) pairs[k / 2] += part<int16_t>(a, k) * part<int16_t>(b, k);
  return pairs;
}

__attribute__((noinline)) static void add_dot(vi32& sum, const vi32& a, const vi32& b) {
  for (int k = 0; k < 4 * W; ++k) sum[k / 4] += byte_product(a, b, k);
}

static bool has_dot() { return EMULATED_DOT; }

}  // namespace tc::kernels
#endif
