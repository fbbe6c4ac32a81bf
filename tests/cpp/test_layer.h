// A small layer on the CPU, with the memory behind its views.
#pragma once

#include <cstdint>
#include <vector>

#include "moesaic/moe.h"

namespace moesaic {

struct TestMatrices {
  // All weights are 1.
  TestMatrices(int64_t count, int64_t num_rows, int64_t k)
      : count(count),
        num_rows(num_rows),
        k(k),
        data(count * num_rows * k / 2, 0x22),
        scales(data.size() / 8, 0x38),
        global_scales(count, 1.0F) {}

  QuantizedView view() {
    return {.data = contiguous(data.data(), DType::kUint8, {count, num_rows, k / 2}),
            .scales = contiguous(scales.data(), DType::kFloat8E4m3, {count, num_rows, k / 16}),
            .global_scale = contiguous(global_scales.data(), DType::kFp32, {count})};
  }

  int64_t count, num_rows, k;
  std::vector<uint8_t> data, scales;
  std::vector<float> global_scales;
};

struct TestLayer {
  static constexpr uint8_t kUnwritten = 0xA5;

  TestLayer(int64_t num_experts, int64_t hidden, int64_t intermediate)
      : config{.hidden = hidden, .intermediate = intermediate, .num_experts = num_experts},
        gate(num_experts, intermediate, hidden),
        up(gate),
        down(num_experts, hidden, intermediate),
        packed_bytes(num_experts * moe().packed_expert_bytes(), kUnwritten) {}

  [[nodiscard]] Moe moe() const { return {config, Device{}}; }
  MoeWeights weights() { return {gate.view(), up.view(), down.view()}; }
  TensorView packed() {
    return contiguous(packed_bytes.data(), DType::kUint8, {config.num_experts, moe().packed_expert_bytes()});
  }
  void pack() { moe().pack(weights(), packed()); }

  MoeConfig config;
  TestMatrices gate, up, down;
  std::vector<uint8_t> packed_bytes;
};

}  // namespace moesaic
