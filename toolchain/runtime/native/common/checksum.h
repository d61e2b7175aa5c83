// The CRC-32 of zip and zlib, at the speed of memory where the processor helps.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace tc {

// Continues `crc`, which starts as 0.
uint32_t crc32(uint32_t crc, const void* data, size_t bytes);

}  // namespace tc
