// Routing on the CPU: a thread for each token.
#pragma once

#include <array>
#include <cstdint>

#include "route/token.h"

namespace moesaic::routing {

struct OneLane {
  static constexpr int kCount = 1;
  static int idx() { return 0; }
  static uint32_t max(uint32_t value) { return value; }
  static float sum(float value) { return value; }
  static void sync() {}
  static float widen_fp16(uint32_t bits) { return fp16_value(bits); }
};

inline void run_on_cpu(const Call& call) {
  [[maybe_unused]] constexpr int kTokensWorthThreads = 16;
#pragma omp parallel for if (call.num_tokens >= kTokensWorthThreads)
  for (int token_idx = 0; token_idx < call.num_tokens; ++token_idx) {
    std::array<Quad, Scratch::quads_for(kMaxExperts)> memory;
    TokenRouter<OneLane>(call, {memory.data(), call.num_experts}).route(token_idx);
  }
}

}  // namespace moesaic::routing
