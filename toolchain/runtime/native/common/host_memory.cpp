#include "common/host_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/checksum.h"

namespace tc {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kHugePage = 2 << 20;
constexpr int64_t kWeightAlignment = 256;
constexpr int64_t kSliceBytes = 256 << 10;  // stays in the cache from the read to the checksum

bool map_file(int file, int64_t offset, int64_t bytes, FileBytes& part) {
  int64_t lead = offset % sysconf(_SC_PAGESIZE);
  void* mapping = mmap(nullptr, lead + bytes, PROT_READ, MAP_PRIVATE, file, offset - lead);
  if (mapping == MAP_FAILED) return false;
  part = {static_cast<char*>(mapping) + lead, mapping, static_cast<size_t>(lead + bytes)};
  // Both are hints: fewer TLB misses while weights stream by, and no wait for the disk in the first run.
  madvise(mapping, part.mapped_bytes, MADV_HUGEPAGE);
  madvise(mapping, part.mapped_bytes, MADV_WILLNEED);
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

WeightFile::~WeightFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool WeightFile::open(const char* path, int64_t offset, int64_t bytes, int64_t expected_crc32, tc_error* error) {
  if (!path) return fail(error, TC_ERROR_WEIGHTS, "the model has weights: set weights_path to its weights.bin");
  struct stat status = {};
  descriptor_ = ::open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a named pipe would block
  if (descriptor_ < 0 || fstat(descriptor_, &status) != 0) {
    return fail(error, TC_ERROR_WEIGHTS, "cannot open the weights %s: %s", path, strerror(errno));
  }
  if (!S_ISREG(status.st_mode)) return fail(error, TC_ERROR_WEIGHTS, "the weights %s are not a regular file", path);
  offset_ = offset;
  bytes_ = bytes;
  expected_crc32_ = expected_crc32;
  return status.st_size - offset >= bytes ||
         fail(error, TC_ERROR_WEIGHTS, "%s has %lld bytes, but the model's weights reach to byte %llu", path,
              (long long)status.st_size, (unsigned long long)offset + bytes);
}

bool WeightFile::read(char* to, int64_t start, int64_t bytes, tc_error* error) const {
  for (int64_t done = 0; done < bytes;) {
    ssize_t got = pread(descriptor_, to + done, bytes - done, offset_ + start + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return fail(error, TC_ERROR_WEIGHTS, "cannot read the weights: %s", strerror(got ? errno : EIO));
    done += got;
  }
  return true;
}

bool WeightFile::read_checked(char* to, int64_t start, int64_t bytes, tc_error* error) {
  for (int64_t done = 0; done < bytes; done += kSliceBytes) {
    const int64_t count = bytes - done < kSliceBytes ? bytes - done : kSliceBytes;
    if (!read(to + done, start + done, count, error)) return false;
    if (expected_crc32_ >= 0) crc32_ = crc32(crc32_, to + done, count);
  }
  checked_bytes_ = start + bytes;
  return true;
}

// Reads instead of mapping, which would make every page resident.
bool WeightFile::verify(tc_error* error) {
  if (expected_crc32_ < 0) return true;
  char* slice = static_cast<char*>(allocate_host(kSliceBytes, error));
  bool ok = slice != nullptr;
  while (ok && checked_bytes_ < bytes_) {
    const int64_t left = bytes_ - checked_bytes_;
    ok = read_checked(slice, checked_bytes_, left < kSliceBytes ? left : kSliceBytes, error);
  }
  free(slice);
  return ok && (crc32_ == expected_crc32_ ||
                fail(error, TC_ERROR_WEIGHTS,
                     "weights.bin does not match its checksum: it is damaged, or belongs to another build"));
}

bool WeightFile::take(int64_t start, int64_t bytes, bool copy, FileBytes& part, tc_error* error) const {
  const int64_t offset = offset_ + start;
  if (bytes == 0 || (!copy && offset % kWeightAlignment == 0 && map_file(descriptor_, offset, bytes, part)))
    return true;
  part.data = static_cast<char*>(allocate_host(bytes, error));
  return part.data && read(part.data, start, bytes, error);
}

bool make_writable(FileBytes& part, tc_error* error) {
  return !part.mapping || mprotect(part.mapping, part.mapped_bytes, PROT_READ | PROT_WRITE) == 0 ||
         fail(error, TC_ERROR_MEMORY, "cannot make the weights writable: %s", strerror(errno));
}

void release_file_bytes(FileBytes& part) {
  if (part.mapping) {
    munmap(part.mapping, part.mapped_bytes);
  } else {
    free(part.data);
  }
  part = {};
}

}  // namespace tc
