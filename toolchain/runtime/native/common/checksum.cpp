// A model's library links to nothing but the C library, so it cannot take this from zlib.
#include "common/checksum.h"

#include <string.h>
#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace tc {
namespace {

// Multiplies by a power of x, modulo the CRC's polynomial. The highest bit is the constant term.
constexpr uint32_t times_x(uint32_t remainder, int power) {
  while (power-- > 0) remainder = remainder >> 1 ^ (remainder & 1 ? 0xEDB88320 : 0);
  return remainder;
}

struct ByteTable {
  uint32_t entries[256] = {};
  constexpr ByteTable() {
    for (uint32_t byte = 0; byte < 256; ++byte) entries[byte] = times_x(byte, 8);
  }
};

uint32_t add_bytes(uint32_t remainder, const unsigned char* data, size_t bytes) {
  static constexpr ByteTable table;
  while (bytes-- > 0) remainder = remainder >> 8 ^ table.entries[(remainder ^ *data++) & 255];
  return remainder;
}

#if defined(__x86_64__)

constexpr size_t kBlockBytes = 128;

bool can_add_blocks() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("pclmul");
}

// Carry-less multiplication moves one block onto the next without changing the remainder, until one block is left.
uint32_t add_blocks(uint32_t remainder, const unsigned char* data, size_t blocks) {
  typedef uint64_t Lane __attribute__((vector_size(16)));
  constexpr auto shift = [](int bits) { return uint64_t{times_x(0x80000000, bits)} << 1; };
  constexpr Lane factors = {shift(8 * kBlockBytes + 32), shift(8 * kBlockBytes - 32)};
  Lane lanes[kBlockBytes / sizeof(Lane)];
  memcpy(lanes, data, kBlockBytes);
  lanes[0] ^= Lane{remainder, 0};
  while (--blocks > 0) {
    data += kBlockBytes;
#pragma GCC unroll 8
    for (size_t k = 0; k < kBlockBytes / sizeof(Lane); ++k) {
      Lane low = lanes[k], high = lanes[k], next;
      __asm__("pclmulqdq $0x00, %1, %0" : "+x"(low) : "x"(factors));
      __asm__("pclmulqdq $0x11, %1, %0" : "+x"(high) : "x"(factors));
      memcpy(&next, data + k * sizeof(Lane), sizeof next);
      lanes[k] = low ^ high ^ next;
    }
  }
  return add_bytes(0, reinterpret_cast<unsigned char*>(lanes), kBlockBytes);
}

#elif defined(__aarch64__)

constexpr size_t kBlockBytes = 8;

bool can_add_blocks() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }

uint32_t add_blocks(uint32_t remainder, const unsigned char* data, size_t blocks) {
  for (uint64_t word; blocks-- > 0; data += kBlockBytes) {
    memcpy(&word, data, sizeof word);
    __asm__(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(remainder) : "r"(word));
  }
  return remainder;
}

#else

constexpr size_t kBlockBytes = 1;

bool can_add_blocks() { return true; }

constexpr auto add_blocks = add_bytes;

#endif

}  // namespace

uint32_t crc32(uint32_t crc, const void* data, size_t bytes) {
  const unsigned char* start = static_cast<const unsigned char*>(data);
  const size_t blocks = can_add_blocks() ? bytes / kBlockBytes : 0;
  const uint32_t remainder = blocks > 0 ? add_blocks(~crc, start, blocks) : ~crc;
  return ~add_bytes(remainder, start + blocks * kBlockBytes, bytes - blocks * kBlockBytes);
}

}  // namespace tc
