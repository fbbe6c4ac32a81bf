// A router's product as a launch of its own. A block takes a square of logits at a time, or eight tokens'
// gates.

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/kernels/route.h"
#include "cuda/launch.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/router/product.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kNumThreads = kLogitParts * kWarpLanes, kOctetLogits = kOctetTokens * kOctetTokens;

struct Tiles {
  int side;
  int64_t across, of_logits, of_gates;

  constexpr Tiles(const routing::Product& product, int octets)
      : side(octets * kOctetTokens),
        across(product.weight.data != nullptr ? ceil_div(product.num_experts, side) : 0),
        of_logits(across * ceil_div<int64_t>(product.num_tokens, side)),
        of_gates(product.has_gate() ? ceil_div<int64_t>(product.num_tokens, kOctetTokens) : 0) {}
};

__device__ Span run_from(int64_t first, int most, int end) {
  return {static_cast<int>(first), static_cast<int>(std::min<int64_t>(most, end - first))};
}

// Adds up the parts of an octet of experts. `to` is [tokens, num_rows].
template <size_t kOctets>
__device__ void store_octet(const std::array<float2, kOctets>& sums, LogitParts* parts, Span experts,
                            Span tokens, float bias, float* to, int num_rows) {
  __syncthreads();
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) parts[octet].put(ptx::warp_idx(), sums[octet]);
  __syncthreads();
  const int expert = threadIdx.x % kOctetTokens, token = threadIdx.x / kOctetTokens;
  if (expert >= experts.count || token >= tokens.count) return;
  to[int64_t{tokens.first + token} * num_rows + experts.first + expert] =
      parts[token / kOctetTokens].total(expert * kOctetTokens + token % kOctetTokens, bias);
}

// More than one octet is for weights of the tokens' type, in vectors.
template <int kOctets>
__global__ void __launch_bounds__(kNumThreads, 1)
    logits_kernel(const __grid_constant__ routing::Product product, const Tiles tiles) {
  static_assert(kOctets * kOctetLogits <= kNumThreads);
  __shared__ std::array<LogitParts, kOctets> parts;
  ptx::allow_next_kernel();
  ptx::wait_for_earlier_kernels();
#pragma unroll 1
  for (int64_t idx = blockIdx.x; idx < tiles.of_gates + tiles.of_logits; idx += gridDim.x) {
    if (idx < tiles.of_gates) {
      const Span row{0, 1}, tokens = run_from(idx * kOctetTokens, kOctetTokens, product.num_tokens);
      const std::array sums{multiply_octets<true>(
          logit_part(product, product.gate, row, tokens, ptx::warp_idx()), product.is_in_vectors)};
      store_octet(sums, parts.data(), row, tokens, 0, product.gate_logits, 1);
      continue;
    }
    const int64_t tile_idx = idx - tiles.of_gates, down = tile_idx / tiles.across;
    const Span experts =
                   run_from((tile_idx - down * tiles.across) * tiles.side, tiles.side, product.num_experts),
               tokens = run_from(down * tiles.side, tiles.side, product.num_tokens);
    const LogitPart part = logit_part(product, product.weight, experts, tokens, ptx::warp_idx());
    LogitSums<kOctets> sums;
    if constexpr (kOctets == 1) {
      sums[0][0] = multiply_octets<true>(part, product.is_in_vectors);
    } else {
      sums = multiply_16_bit<kOctets>(part);
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Span own{experts.first + octet * kOctetTokens, experts.count - octet * kOctetTokens};
      store_octet(sums[octet], parts.data(), own, tokens,
                  bias_of(product, own.first + threadIdx.x % kOctetTokens), product.logits,
                  product.num_experts);
    }
  }
}

}  // namespace

void compute_logits(const routing::Product& product, int device_idx, Stream stream) {
  constexpr int64_t kWave = 128, kMaxBlocks = 1 << 16;
  const DeviceGuard guard(device_idx);
  // Larger tiles read less in all, and smaller ones are over sooner.
  const bool may_be_larger = product.is_in_vectors && product.weight.dtype == product.x.dtype;
  int octets = 1;
  while (may_be_larger && octets < 4 && Tiles(product, octets).of_logits > kWave) octets *= 2;
  routing::Product copy = product;
  Tiles tiles(product, octets);
  std::array<void*, 2> arguments{&copy, &tiles};
  const auto kernel = octets == 1 ? logits_kernel<1> : octets == 2 ? logits_kernel<2> : logits_kernel<4>;
  launch(reinterpret_cast<const void*>(kernel),
         {static_cast<int>(std::min(tiles.of_gates + tiles.of_logits, kMaxBlocks)), kNumThreads}, stream,
         arguments.data(), "launch the router's product");
}

}  // namespace moesaic::gpu
