#include "host_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace tc {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kHugePage = 2 << 20;
constexpr int64_t kWeightAlignment = 256;
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older C libraries do not name

bool copy_part(int file, int64_t offset, int64_t bytes, FilePart& part, tc_error* error) {
  part.data = static_cast<char*>(allocate_host(bytes, error));
  if (!part.data) return false;
  for (int64_t done = 0; done < bytes;) {
    ssize_t got = pread(file, part.data + done, bytes - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return fail(error, TC_ERROR_WEIGHTS, "cannot read the weights: %s", strerror(got ? errno : EIO));
    done += got;
  }
  return true;
}

bool map_part(int file, int64_t offset, int64_t bytes, FilePart& part) {
  int64_t lead = offset % sysconf(_SC_PAGESIZE);
  void* mapping = mmap(nullptr, lead + bytes, PROT_READ, MAP_PRIVATE, file, offset - lead);
  if (mapping == MAP_FAILED) return false;
  part = {static_cast<char*>(mapping) + lead, mapping, static_cast<size_t>(lead + bytes)};
  // Both are hints: fewer TLB misses while weights stream by, and no page faults in the first run.
  madvise(mapping, part.mapped_bytes, MADV_HUGEPAGE);
  if (madvise(mapping, part.mapped_bytes, kPopulateRead) != 0) madvise(mapping, part.mapped_bytes, MADV_WILLNEED);
  return true;
}

}  // namespace

void* allocate_host(size_t bytes, tc_error* error) {
  bool huge = bytes >= kHugePage / 2;
  size_t rounded = huge ? (bytes + kHugePage - 1) / kHugePage * kHugePage : bytes;
#ifdef __SANITIZE_ADDRESS__
  rounded = bytes;  // slack would hide an overrun
#endif
  void* data = nullptr;
  if (rounded < bytes || posix_memalign(&data, huge ? kHugePage : kPage, rounded) != 0) {
    fail(error, TC_ERROR_MEMORY, "out of memory: cannot allocate %zu bytes", bytes);
    return nullptr;
  }
  if (huge) madvise(data, rounded, MADV_HUGEPAGE);
  return data;
}

bool open_part(const char* path, int64_t offset, int64_t bytes, bool copy, FilePart& part, tc_error* error) {
  if (bytes == 0) return true;
  if (!path) return fail(error, TC_ERROR_WEIGHTS, "the model has weights: set weights_path to its weights.bin");
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return fail(error, TC_ERROR_WEIGHTS, "cannot open the weights %s: %s", path, strerror(errno));
  struct stat status = {};
  bool ok = fstat(file, &status) == 0 && status.st_size - offset >= bytes;
  if (!ok) {
    fail(error, TC_ERROR_WEIGHTS, "%s has %lld bytes, but the model's weights reach to byte %lld", path,
         (long long)status.st_size, (long long)(offset + bytes));
  } else if (copy || offset % kWeightAlignment != 0 || !map_part(file, offset, bytes, part)) {
    ok = copy_part(file, offset, bytes, part, error);
  }
  close(file);
  return ok;
}

void close_part(FilePart& part) {
  if (part.mapping) {
    munmap(part.mapping, part.mapped_bytes);
  } else {
    free(part.data);
  }
  part = {};
}

}  // namespace tc
