// Memory of the host: aligned blocks, and parts of the weights file.
#pragma once
#include "common/program.h"

namespace tc {

// Aligned to a page, and backed by huge pages where the system allows it. Release it with `free`.
void* allocate_host(size_t bytes, tc_error* error);

// Bytes of a file, either mapped or copied.
struct FileBytes {
  char* data;
  void* mapping;  // null for a copy
  size_t mapped_bytes;
};

// A write then copies its page, and never reaches the file.
bool make_writable(FileBytes& part, tc_error* error);
void release_file_bytes(FileBytes& part);

// weights.bin, by itself or inside a larger file. The FileBytes that it gives outlive it.
class WeightFile {
 public:
  WeightFile() = default;
  WeightFile(const WeightFile&) = delete;
  ~WeightFile();

  // With a negative `expected_crc32`, nothing is checked.
  bool open(const char* path, int64_t offset, int64_t bytes, int64_t expected_crc32, tc_error* error);
  // Reads the bytes that follow those of its last call, and adds them to the checksum while they are in the cache.
  bool read_checked(char* to, int64_t start, int64_t bytes, tc_error* error);
  // Reads what `read_checked` has not, and compares the checksum.
  bool verify(tc_error* error);
  // A mapped page becomes resident when it is first read, so the unused rows of an embedding cost no memory.
  bool take(int64_t start, int64_t bytes, bool copy, FileBytes& part, tc_error* error) const;

 private:
  bool read(char* to, int64_t start, int64_t bytes, tc_error* error) const;

  int descriptor_ = -1;
  int64_t offset_ = 0, bytes_ = 0;
  int64_t expected_crc32_ = -1, checked_bytes_ = 0;
  uint32_t crc32_ = 0;
};

}  // namespace tc
