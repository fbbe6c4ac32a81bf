// How a layer would run on a device. Planning is pure: it needs no GPU and launches nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moesaic/formats.h"
#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

enum class Engine : uint8_t { kCpu, kMma, kWgmma, kBlockScaled, kWgmmaWide, kTcgen05 };

// What an expert layer computes.
struct MoeConfig {
  Format format = Format::kNvfp4;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t num_experts = 0;
  Activation activation{};     // kRelu2 has no gate.
  DType dtype = DType::kBf16;  // Of the output, and of tokens that are not quantised: kBf16 or kFp16.
  InputFormat input_format = InputFormat::kNone;
  bool has_expert_input_scales = false;  // The first GEMM's stored input scale is [E], and not [].
  bool has_gate_bias = false, has_up_bias = false, has_down_bias = false;
  bool has_small_groups = false;  // Of 32, in any kInt4 matrix. Those take more room.
};

// What a linear layer computes.
struct LinearConfig {
  Format format = Format::kNvfp4;
  int64_t in_features = 0;
  int64_t out_features = 0;    // Of all the parts together.
  int64_t num_parts = 1;       // Matrices along out_features, each with its own scales.
  DType dtype = DType::kBf16;  // Of the output, and of tokens that are not quantised: kBf16 or kFp16.
  InputFormat input_format = InputFormat::kNone;
  bool has_bias = false;
  bool has_small_groups = false;  // As for experts.
};

struct Batch {
  int64_t num_tokens = 0;
  int64_t top_k = 0;
};

// What timing has found best for some batches on one GPU. A hint can change a layer's speed, and the order of
// its sums. The planner takes the nearest value that can run, and makes its own choice where there is none.
struct PlanHints {
  int64_t min_tokens = 0, max_tokens = 0, top_k = 0;  // The batches.
  std::optional<Engine> engine{};
  std::optional<bool> deals_tasks{};      // Blocks take tasks in turn, instead of claiming them.
  std::optional<bool> rounds_in_tiles{};  // Each tile rounds its own tokens.
  std::optional<int> stages{};
  std::optional<int> tile_tokens{}, tile_rows{};  // The most in a tile. Rows are the first GEMM's weights'.
  std::optional<int> k_parts{};                   // The blocks that share a linear layer's K.
};

// Choices that are otherwise the planner's.
struct PlanOptions {
  std::optional<Engine> engine{};
  std::optional<int64_t> max_sms{};
  // False lets experts add their results to the output in any order, in batches where that is faster.
  bool deterministic = true;
  std::vector<PlanHints> hints{};  // A batch follows the first that is for it.
  // A token's bits depend on nothing else in its batch, nor on the batch's size. A CPU's never do.
  bool batch_invariant = false;
};

// All that planning knows of a device.
struct DeviceSpec {
  std::string name{};
  DeviceType type = DeviceType::kCpu;
  int architecture = 0;  // Compute capability times ten: 90 for Hopper.
  int num_sms = 0;       // On a CPU, threads.
  int shared_bytes = 0;  // The most that one block may have.
};

// A device of this machine. Throws std::runtime_error, saying why, for a GPU that this build cannot use.
DeviceSpec describe(Device device);

// A GPU that need not be present, such as a100, rtx-4090, h100 or dgx-spark. The error for an unknown name
// lists them all.
DeviceSpec describe(std::string_view gpu_name);

struct TileShape {
  int weight_rows = 0;
  int tokens = 0;
  int k = 0;
};

// The values may change with each release.
struct Plan {
  Engine engine = Engine::kCpu;
  TileShape tile{};  // Of the first GEMM, under even routing.
  int stages = 0;
  int shared_bytes = 0;
  int num_blocks = 0;           // On a CPU, threads.
  int64_t workspace_bytes = 0;  // Suffices for every smaller batch too.
};

// Why the layer cannot run there, or nothing if it can.
std::optional<std::string> why_unsupported(const MoeConfig& config, Batch batch, const DeviceSpec& device,
                                           const PlanOptions& options = {});
std::optional<std::string> why_unsupported(const LinearConfig& config, int64_t num_tokens,
                                           const DeviceSpec& device, const PlanOptions& options = {});

// Throws std::invalid_argument where why_unsupported() has a reason.
Plan plan(const MoeConfig& config, Batch batch, const DeviceSpec& device, const PlanOptions& options = {});
Plan plan(const LinearConfig& config, int64_t num_tokens, const DeviceSpec& device,
          const PlanOptions& options = {});

}  // namespace moesaic
#pragma GCC visibility pop
