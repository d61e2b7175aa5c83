// Memory of the host: aligned blocks, and parts of the weights file.
#pragma once
#include "program.h"

namespace tc {

// Aligned to a page, and backed by huge pages where the system allows it. Release it with `free`.
void* allocate_host(size_t bytes, tc_error* error);

// Read-only bytes of a file, either mapped or copied.
struct FilePart {
  char* data;
  void* mapping;  // null for a copy
  size_t mapped_bytes;
};

bool open_part(const char* path, int64_t offset, int64_t bytes, bool copy, FilePart& part, tc_error* error);
void close_part(FilePart& part);

}  // namespace tc
