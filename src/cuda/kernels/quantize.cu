// Quantising in one launch. A thread takes a run of 16 values at a time, and the kernels differ in how far a
// largest magnitude has to travel before a run can be rounded:
//
//   between lanes     blocks of up to 1 x 128, and any format under a stored scale
//   through a block   128 x 128 blocks, whole rows, and small whole matrices
//   across the grid   large whole matrices, under a cooperative launch
//
// The last two read their values twice, the second time from a cache if they fit one.

#include <cooperative_groups.h>

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/convert.h"
#include "cuda/kernels/for_each.cuh"
#include "cuda/launch.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/warp.cuh"
#include "format/layout.h"
#include "format/quantize.h"

namespace moesaic::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWhole = ScaleBlock::kWhole;

// Up to here a block walks a matrix in a few steps, and spares the grid its two barriers.
constexpr int64_t kMaxRunsForOneBlock = 2 * kThreads;

__device__ Team whole_block() { return {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)}; }

// Every thread of the block calls this, and gets the answer.
__device__ uint32_t block_max(uint32_t bits) {
  __shared__ uint32_t warp_bits[kThreads / kWarpLanes];
  bits = __reduce_max_sync(ptx::kAllLanes, bits);
  if (threadIdx.x % kWarpLanes == 0) warp_bits[threadIdx.x / kWarpLanes] = bits;
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / kWarpLanes; ++warp) bits = max(bits, warp_bits[warp]);
  __syncthreads();  // The next call writes the same slots.
  return bits;
}

// Calls visit(place) for this block's share of the tiles.
template <class Visitor>
__device__ void for_own_tiles(StackIndex num_tiles, Visitor visit) {
  for (int64_t count = blockIdx.x; count < num_tiles.size(); count += gridDim.x) visit(num_tiles.nth(count));
}

// How many neighbouring lanes share a block's scale.
constexpr int lanes_per_scale(const Quantizer& quantizer) {
  return quantizer.has_matrix_scale() ? 1 : static_cast<int>(quantizer.out.block.columns() / kRunLength);
}

// Rows are padded, so that a ragged block still has all of its lanes.
constexpr StackIndex padded_runs(const Quantizer& quantizer) {
  const StackIndex runs = quantizer.num_runs();
  return {runs.matrix, runs.row, round_up(runs.column, lanes_per_scale(quantizer))};
}

__global__ void __launch_bounds__(kThreads)
    quantize_by_lanes_kernel(const __grid_constant__ Quantizer quantizer, StackIndex runs) {
  ptx::allow_next_kernel();
  ptx::wait_for_earlier_kernels();
  // All of a warp stays in the loop, for the shuffles.
  for (int64_t first = int64_t{blockIdx.x} * kThreads; first < runs.size(); first += gridDim.x * kThreads) {
    const bool has_run = first + threadIdx.x < runs.size();
    const StackIndex run = runs.nth(has_run ? first + threadIdx.x : first);
    const float matrix_scale = quantizer.has_matrix_scale() ? quantizer.matrix_scale(run.matrix) : 1.0F;
    const Run values = quantizer.read(run);
    uint32_t bits = amax_bits(values);
    for (int distance = 1; distance < lanes_per_scale(quantizer); distance *= 2) {
      bits = max(bits, __shfl_xor_sync(ptx::kAllLanes, bits, distance));
    }
    if (has_run) quantizer.write(run, values, bits, matrix_scale);
  }
}

// A tile is all that shares a scale.
__global__ void __launch_bounds__(kThreads)
    quantize_by_blocks_kernel(const __grid_constant__ Quantizer quantizer, ScaleBlock tile) {
  ptx::allow_next_kernel();
  ptx::wait_for_earlier_kernels();
  for_own_tiles(quantizer.num_tiles(tile), [&](StackIndex place) {
    const uint32_t bits = block_max(quantizer.tile_amax_bits(tile, place, whole_block()));
    float matrix_scale = 1;
    if (quantizer.has_matrix_scale()) {
      matrix_scale = quantizer.matrix_scale_for(bits);
      if (threadIdx.x == 0) quantizer.matrix_scale(place.matrix) = matrix_scale;
    }
    quantizer.write_tile(tile, place, bits, matrix_scale, whole_block());
  });
}

// There is no scratch: a matrix's largest magnitude gathers in the four bytes of its own scale, marked by the
// sign bit. The scale replaces it while other blocks are still reading, and they can use either.
__global__ void __launch_bounds__(kThreads)
    quantize_by_grid_kernel(const __grid_constant__ Quantizer quantizer, ScaleBlock tile) {
  constexpr uint32_t kIsAmax = 0x80000000;
  const auto grid = cooperative_groups::this_grid();
  const StackIndex num_tiles = quantizer.num_tiles(tile);
  const auto slot = [&](int64_t matrix_idx) {
    return &quantizer.out.global_scales.at<uint32_t>({matrix_idx, 0, 0});
  };

  ptx::wait_for_earlier_kernels();
  for (int64_t idx = blockIdx.x * kThreads + threadIdx.x; idx < num_tiles.matrix;
       idx += gridDim.x * kThreads) {
    *slot(idx) = kIsAmax;
  }
  grid.sync();

  for_own_tiles(num_tiles, [&](StackIndex place) {
    const uint32_t bits = block_max(quantizer.tile_amax_bits(tile, place, whole_block()));
    if (threadIdx.x == 0) atomicMax(slot(place.matrix), kIsAmax | bits);
  });
  grid.sync();
  ptx::allow_next_kernel();  // Not before the last barrier, whose memory the next kernel may be given.

  for_own_tiles(num_tiles, [&](StackIndex place) {
    uint32_t bits = __ldcg(slot(place.matrix));
    if ((bits & kIsAmax) != 0) bits = magnitude_bits(quantizer.matrix_scale_for(bits ^ kIsAmax));
    if (place.row == 0 && place.column == 0 && threadIdx.x == 0) *slot(place.matrix) = bits;
    quantizer.write_tile(tile, place, 0, __uint_as_float(bits), whole_block());
  });
}

template <class Extra>
void launch_quantizer(void (*kernel)(Quantizer, Extra), LaunchShape shape, Quantizer quantizer, Extra extra,
                      Stream stream) {
  if (shape.num_blocks == 0) return;
  std::array<void*, 2> arguments{&quantizer, &extra};
  launch(reinterpret_cast<const void*>(kernel), shape, stream, arguments.data(), "launch the quantiser");
}

int grid_for(int64_t num_blocks, int64_t limit = kMaxGridBlocks) {
  return static_cast<int>(std::min(num_blocks, limit));
}

void quantize_by_lanes(const Quantizer& quantizer, Stream stream) {
  const StackIndex runs = padded_runs(quantizer);
  const LaunchShape shape{.num_blocks = grid_for(ceil_div(runs.size(), kThreads)), .num_threads = kThreads};
  launch_quantizer(quantize_by_lanes_kernel, shape, quantizer, runs, stream);
}

void quantize_by_blocks(const Quantizer& quantizer, ScaleBlock tile, Stream stream) {
  const StackIndex runs = quantizer.num_runs();
  const int64_t tile_runs =
      std::min(tile.rows(), runs.row) * std::min(tile.columns() / kRunLength, runs.column);
  const LaunchShape shape{.num_blocks = grid_for(quantizer.num_tiles(tile).size()),
                          .num_threads = static_cast<int>(
                              std::clamp<int64_t>(round_up(tile_runs, kWarpLanes), kWarpLanes, kThreads))};
  launch_quantizer(quantize_by_blocks_kernel, shape, quantizer, tile, stream);
}

int64_t max_resident_blocks(int device_idx) {
  int num_sms = 0, blocks_per_sm = 0;
  check(cudaDeviceGetAttribute(&num_sms, cudaDevAttrMultiProcessorCount, device_idx), "describe the device");
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, quantize_by_grid_kernel, kThreads, 0),
        "size the quantiser's grid");
  return int64_t{num_sms} * blocks_per_sm;
}

// A tile gives each thread a run at the least, and more only once every block has enough tiles to even out.
void quantize_by_grid(const Quantizer& quantizer, Queue queue) {
  constexpr int64_t kMinTilesPerBlock = 16;
  const int64_t max_blocks = max_resident_blocks(queue.device_idx);
  const StackIndex runs = quantizer.num_runs();
  const int64_t tile_runs = std::max(runs.size() / (max_blocks * kMinTilesPerBlock), int64_t{kThreads});
  const auto floor_log2 = [](int64_t value) {
    return static_cast<int>(std::bit_width(static_cast<uint64_t>(value))) - 1;
  };
  const ScaleBlock tile = runs.column <= tile_runs ? ScaleBlock{floor_log2(tile_runs / runs.column), kWhole}
                                                   : ScaleBlock{0, floor_log2(tile_runs * kRunLength)};
  const LaunchShape shape{.num_blocks = grid_for(quantizer.num_tiles(tile).size(), max_blocks),
                          .num_threads = kThreads,
                          .is_cooperative = true};
  launch_quantizer(quantize_by_grid_kernel, shape, quantizer, tile, queue.stream);
}

}  // namespace

void quantize(const Quantizer& quantizer, Queue queue) {
  const DeviceGuard guard(queue.device_idx);
  const StackIndex runs = quantizer.num_runs();
  const ScaleBlock block = quantizer.out.block;
  const bool is_short_run = block.rows() == 1 && block.columns() <= kWarpLanes * kRunLength;
  if (quantizer.is_matrix_scale_given || (!quantizer.has_matrix_scale() && is_short_run)) {
    quantize_by_lanes(quantizer, queue.stream);
  } else if (quantizer.has_matrix_scale() && runs.row * runs.column > kMaxRunsForOneBlock) {
    quantize_by_grid(quantizer, queue);
  } else if (quantizer.has_matrix_scale()) {
    quantize_by_blocks(quantizer, {kWhole, kWhole}, queue.stream);
  } else {
    quantize_by_blocks(quantizer, block, queue.stream);
  }
}

template void for_each(const DequantizeRun&, Queue);

}  // namespace moesaic::gpu
