#include "cpu/instruction_set.h"

#include <array>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace moesaic::cpu {
namespace {

#ifdef __x86_64__

constexpr std::array kSets = {
    InstructionSet{"SSE2", kLoopBaseline, kEpilogueBaseline, kConvertBaseline},
    InstructionSet{"AVX2", kLoopAvx2, kEpilogueAvx2, kConvertAvx2},
    InstructionSet{"AVX-512", kLoopAvx512, kEpilogueAvx512, kConvertAvx2},
    InstructionSet{"AVX-512-BF16", kLoopAvx512, kEpilogueAvx512, kConvertAvx2, &kLoopBf16, is_exact_in_bf16},
    InstructionSet{"AMX", kLoopAvx512, kEpilogueAvx512, kConvertAvx2, &kLoopAmx, has_bf16_codes}};

// Linux lends the tile registers only to a process that has asked for them, and may refuse.
bool may_use_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

int count_supported() {
  __builtin_cpu_init();  // A static constructor may call us before the compiler's own has run.
  // Whatever has both also has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return 2;
  if (!__builtin_cpu_supports("avx512bf16")) return 3;
  if (may_use_amx()) return 5;
  // On Sapphire Rapids, a large batch took 1.3 times as long with the dot products as in FP32.
  return __builtin_cpu_is("intel") ? 3 : 4;
}

#elif defined(__aarch64__)

constexpr std::array kSets = {InstructionSet{"NEON", kLoopBaseline, kEpilogueBaseline, kConvertBaseline},
                              InstructionSet{"NEON-BF16", kLoopBaseline, kEpilogueBaseline, kConvertBaseline,
                                             &kLoopBf16, is_exact_in_bf16}};

int count_supported() { return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0 ? 2 : 1; }

#else

constexpr std::array kSets = {InstructionSet{"generic", kLoopBaseline, kEpilogueBaseline, kConvertBaseline}};

int count_supported() { return 1; }

#endif

}  // namespace

std::span<const InstructionSet> supported_instruction_sets() {
  static const int count = count_supported();
  return std::span(kSets).first(count);
}

}  // namespace moesaic::cpu
