// Memory of the host: aligned blocks, and parts of the weights file.
#pragma once
#include "common/program.h"

namespace tc {

// Aligned to a page, and backed by huge pages where the system allows it. Release it with `free`.
void* allocate_host(size_t bytes, tc_error* error);

// Read-only bytes of a file, either mapped or copied.
struct FileBytes {
  char* data;
  void* mapping;  // null for a copy
  size_t mapped_bytes;
};

void release_file_bytes(FileBytes& part);

// weights.bin, by itself or inside a larger file. The FileBytes that it gives outlive it.
class WeightFile {
 public:
  WeightFile() = default;
  WeightFile(const WeightFile&) = delete;
  ~WeightFile();

  bool open(const char* path, int64_t offset, int64_t bytes, tc_error* error);
  bool verify(uint32_t expected_crc32, tc_error* error) const;
  // A mapped page becomes resident when it is first read, so the unused rows of an embedding cost no memory.
  bool take(int64_t start, int64_t bytes, bool copy, FileBytes& part, tc_error* error) const;

 private:
  bool read(char* to, int64_t start, int64_t bytes, tc_error* error) const;

  int descriptor_ = -1;
  int64_t offset_ = 0, bytes_ = 0;
};

}  // namespace tc
