// What the processor can do at best, and a way to hide AVX-512 from a library that has no switch for it.
#include <stdint.h>

typedef float Vector __attribute__((vector_size(TC_LANES * 4)));

// Returns the number of floating-point operations done.
extern "C" double multiply_add(int64_t rounds) {
  constexpr int CHAINS = 12;  // more than the latency times the number of units
  Vector sums[CHAINS] = {}, factor = Vector{} + 0.5f;
  for (int k = 0; k < CHAINS; ++k) sums[k] += float(k + rounds);
  for (int64_t i = 0; i < rounds; ++i) _Pragma("GCC unroll 12") for (Vector& sum : sums) sum = sum * factor + factor;
  volatile float kept;
  for (Vector sum : sums) kept = sum[0];
  return 2.0 * TC_LANES * CHAINS * rounds;
}

// Reads the memory as `streams` interleaved runs, since one run alone may not keep the memory system busy.
extern "C" float read_memory(const Vector* data, int64_t bytes, int64_t streams) {
  const int64_t length = bytes / sizeof(Vector) / streams;
  Vector sum = {};
  for (int64_t i = 0; i + 4 <= length; i += 4) {
    for (const Vector* at = data + i; at < data + streams * length; at += length) sum += (at[0] + at[1]) + (at[2] + at[3]);
  }
  return sum[0];
}

#ifdef __x86_64__
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool allow_cpuid(bool allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed) == 0; }

static void answer_cpuid(int, siginfo_t*, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (*(const uint16_t*)registers[REG_RIP] != 0xA20F) {  // a real fault, which now ends the process
    signal(SIGSEGV, SIG_DFL);
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

// While hidden, the CPUID instruction traps in this thread and those that it starts. False if Linux cannot do that here.
extern "C" bool hide_avx512(bool hidden) {
  struct sigaction action = {};
  action.sa_sigaction = answer_cpuid;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGSEGV, &action, nullptr) == 0 && allow_cpuid(!hidden);
}
#endif
