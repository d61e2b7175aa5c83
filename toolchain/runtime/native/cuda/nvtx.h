// NVTX ranges, for Nsight and other tools. With no tool attached they cost one test.
#pragma once

namespace tc {

// Open for as long as it lives.
class NvtxRange {
 public:
  explicit NvtxRange(const char* text);
  ~NvtxRange();
  NvtxRange(const NvtxRange&) = delete;
};

}  // namespace tc
