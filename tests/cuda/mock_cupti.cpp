// A libcupti that replays samples, and a CUDA driver that runs nothing. Unlike fake_driver.py, they work in any process.
//
// $MOCK_SAMPLES names a file with a cubin's CRC, an offset, a reason's name and a count on each line. The first range
// gives them, three at a time. $MOCK_FAULT is a status for enabling the sampler to return, or "crash".
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

namespace {

struct Reason {
  uint32_t index, samples;
};
struct Record {
  size_t size;
  uint64_t crc, offset;
  uint32_t function, pad;
  char* name;
  size_t reason_count;
  Reason* reasons;
  uint32_t correlation;
};
struct Data {
  size_t size, capacity;
  uint64_t samples, dropped;
  size_t count, remaining;
  uint64_t range;
  Record* records;
  uint64_t library_samples;
  uint8_t overflowed;
};
struct Setting {
  int type, status;
  uint64_t data[3];
};
struct Parameters {
  size_t size;
  void *reserved, *context;
  uint64_t words[3];
};

const char* const kReasons[] = {"selected", "long_scoreboard", "short_scoreboard", "drain", "lg_throttle", "wait",
                                "not_selected", "wait_not_issued"};
constexpr int kReasonCount = sizeof(kReasons) / sizeof(*kReasons), kFirstIndex = 10, kInvalid = 1, kOutOfOrder = 7;
void* const kContext = reinterpret_cast<void*>(7);
bool enabled, controlled, running;
FILE* samples;

int check(const Parameters* p, int words, bool in_order) {
  if (p->size != 24 + 8u * words || p->reserved || p->context != kContext) return kInvalid;
  return in_order ? 0 : kOutOfOrder;
}

int put(void* out, int value) {
  *static_cast<int*>(out) = value;
  return 0;
}

}  // namespace

extern "C" {

int cuptiGetVersion(void* out) { return put(out, 130001); }
int cuptiGetResultString(int, const char** out) { return *out = "CUPTI_ERROR_MOCK", 0; }

int cuptiGetCubinCrc(uint64_t* p) {
  for (uint64_t k = 0; k < p[1]; ++k) p[3] = p[3] * 1099511628211 + reinterpret_cast<uint8_t*>(p[2])[k];
  return p[0] == 32 ? 0 : kInvalid;
}

int cuptiPCSamplingEnable(Parameters* p) {
  const char* fault = getenv("MOCK_FAULT");
  if (fault && !strcmp(fault, "crash")) _Exit(139);
  if (fault) return atoi(fault);
  puts("what a library prints is no part of the answer");
  samples = fopen(getenv("MOCK_SAMPLES"), "r");
  enabled = true;
  return check(p, 0, samples);
}

int cuptiPCSamplingGetNumStallReasons(Parameters* p) {
  *reinterpret_cast<size_t*>(p->words[0]) = kReasonCount;
  return check(p, 1, true);
}

int cuptiPCSamplingGetStallReasons(Parameters* p) {
  for (int k = 0; k < kReasonCount; ++k) {
    reinterpret_cast<uint32_t*>(p->words[1])[k] = kFirstIndex + k;
    sprintf(reinterpret_cast<char**>(p->words[2])[k], "smsp__pcsamp_warps_issue_stalled_%s", kReasons[k]);
  }
  return check(p, 3, true);
}

int cuptiPCSamplingSetConfigurationAttribute(Parameters* p) {
  const Setting* settings = reinterpret_cast<Setting*>(p->words[1]);
  for (uint64_t k = 0; k < p->words[0]; ++k) controlled |= settings[k].type == 6 && settings[k].data[0];
  return check(p, 2, enabled);
}

int cuptiPCSamplingStart(Parameters* p) { return check(p, 0, controlled && (running = !running)); }
int cuptiPCSamplingStop(Parameters* p) { return check(p, 0, !(running = !running)); }
int cuptiPCSamplingDisable(Parameters* p) { return check(p, 0, enabled && !running); }

int cuptiPCSamplingGetData(Parameters* p) {
  Data& data = *reinterpret_cast<Data*>(p->words[0]);
  if (data.size != sizeof(Data) || data.records[0].size != sizeof(Record)) return kInvalid;
  char name[64];
  for (data.count = 0; data.count < 3; ++data.count) {
    Record& record = data.records[data.count];
    if (fscanf(samples, "%lu %lu %63s %u", &record.crc, &record.offset, name, &record.reasons->samples) != 4) break;
    record.reason_count = 1;
    for (int k = 0; k < kReasonCount; ++k) {
      if (!strcmp(name, kReasons[k])) record.reasons->index = kFirstIndex + k;
    }
  }
  data.remaining = !feof(samples);
  return check(p, 1, enabled && !running);
}

// The test defines each other function of the driver, weakly, as one that succeeds.
int cuDriverGetVersion(void* out) { return put(out, 13000); }
int cuDeviceGetCount(void* out) { return put(out, 1); }
int cuDeviceGet(void* out) { return put(out, 0); }
int cuDeviceGetAttribute(void* out, int which) { return put(out, which == 75 ? 9 : which == 76 ? 0 : 1 << 18); }
int cuDevicePrimaryCtxRetain(void** out) { return *out = kContext, 0; }
int cuCtxGetCurrent(void** out) { return *out = kContext, 0; }
int cuMemAlloc_v2(void** out, size_t bytes) { return posix_memalign(out, 512, bytes); }
int cuMemHostAlloc(void** out, size_t bytes) { return !(*out = calloc(bytes, 1)); }
int cuMemHostGetDevicePointer_v2(void** out, void* host) { return *out = host, 0; }
int cuMemcpyDtoHAsync_v2(void* to, void*, size_t bytes) { return !memset(to, 0, bytes); }
}
