#include "cpu/instruction_set.h"

#include <array>

namespace moesaic::cpu {

std::span<const InstructionSet> supported_instruction_sets() {
#ifdef __x86_64__
  static constexpr std::array kSets = {InstructionSet{"SSE2", multiply_strip_baseline, kQuantizeBaseline},
                                       InstructionSet{"AVX2", multiply_strip_avx2, kQuantizeAvx2},
                                       InstructionSet{"AVX-512", multiply_strip_avx512, kQuantizeAvx2}};
  __builtin_cpu_init();  // A static constructor may call us before the compiler's own has run.
  // Whatever has both also has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return std::span(kSets).first(1);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw"))
    return std::span(kSets).first(2);
#elif defined(__aarch64__)
  static constexpr std::array kSets = {InstructionSet{"NEON", multiply_strip_baseline, kQuantizeBaseline}};
#else
  static constexpr std::array kSets = {InstructionSet{"generic", multiply_strip_baseline, kQuantizeBaseline}};
#endif
  return kSets;
}

}  // namespace moesaic::cpu
