// The GPU's engines, as the planner knows them: where each runs, what it multiplies, and its block and tiles.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "format/layout.h"
#include "format/operand.h"
#include "format/packings.h"
#include "moesaic/plan.h"
#include "plan/devices.h"
#include "plan/tensor_memory.h"

namespace moesaic {

// A block's warps. Those that do the math come first, so their threads are numbered from zero. Then come the
// scheduler, the publisher and the token loaders, which hand some of their registers over if they can.
struct BlockShape {
  int math_warps, token_warps;
  int math_registers, other_registers;
  // Last come any warps that the engine runs itself, with a state of this size in shared memory.
  int own_warps = 0;
  int own_bytes = 0;

  [[nodiscard]] constexpr int scheduler_warp() const { return math_warps; }
  [[nodiscard]] constexpr int publisher_warp() const { return math_warps + 1; }
  [[nodiscard]] constexpr int first_token_warp() const { return math_warps + 2; }
  [[nodiscard]] constexpr int first_own_warp() const { return first_token_warp() + token_warps; }
  [[nodiscard]] constexpr int num_warps() const { return first_own_warp() + own_warps; }

  [[nodiscard]] constexpr bool moves_registers() const { return math_registers != other_registers; }
  [[nodiscard]] constexpr int math_threads() const { return math_warps * kWarpLanes; }
  [[nodiscard]] constexpr int token_threads() const { return token_warps * kWarpLanes; }
  [[nodiscard]] constexpr int own_threads() const { return own_warps * kWarpLanes; }
  [[nodiscard]] constexpr int num_threads() const { return num_warps() * kWarpLanes; }
};

constexpr int kMaxTileStrips = 16;
constexpr int kOctetTokens = 8;  // An MMA's N goes in steps of this.
constexpr int kFullTileTokens = 128;
constexpr int kFewestMaxTokens = 48;  // FP8's with mma: with more, SM120 would have room for only one stage.

// A math warp for each strip. Its five warpgroups start with 96 registers a thread.
constexpr BlockShape kStripBlock{
    .math_warps = kMaxTileStrips, .token_warps = 2, .math_registers = 104, .other_registers = 64};

// Two warpgroups, each with registers for the sums of 64 tokens by 256 weights, and for half as many again.
constexpr BlockShape kWideBlock{
    .math_warps = 8, .token_warps = 2, .math_registers = 216, .other_registers = 72};
constexpr int kWarpgroupTokens = 64;

// The same warps, where every thread has an equal share of the registers.
constexpr BlockShape kEvenBlock{
    .math_warps = 8, .token_warps = 2, .math_registers = 168, .other_registers = 168};

// A math warp for each strip, and a warp for each quarter of tensor memory. All start with 80 registers.
constexpr BlockShape kTensorBlock{.math_warps = kMaxTileStrips,
                                  .token_warps = 2,
                                  .math_registers = 88,
                                  .other_registers = 64,
                                  .own_warps = tcgen05::kQuarters,
                                  .own_bytes = 272};

// Under wgmma, warpgroups may share the K of a tile that has no more tokens than this.
constexpr int kMaxWarpgroupSplitTokens = 64;

struct EngineSpec {
  Engine engine;
  int first_architecture, last_architecture;
  std::string_view chips;  // Completes "which only ...".
  BlockShape block;
};

constexpr std::array kEngines{
    EngineSpec{Engine::kMma, 80, 121, "SM80 and later have", kStripBlock},
    EngineSpec{Engine::kWgmma, 90, 90, "SM90 has", kStripBlock},
    EngineSpec{Engine::kWgmmaWide, 90, 90, "SM90 has", kWideBlock},
    EngineSpec{Engine::kBlockScaled, 120, 121, "SM120 and SM121 have", kStripBlock},
    EngineSpec{Engine::kTcgen05, 100, 103, "SM100 and SM103 have", kTensorBlock},
};

// Of any engine but the CPU's.
constexpr EngineSpec spec_of(Engine engine) {
  for (const EngineSpec& spec : kEngines) {
    if (spec.engine == engine) return spec;
  }
  __builtin_unreachable();
}

// Except on Hopper, mma's warps take two strips each. A token is then read from shared memory half as often,
// which is what limits large batches. Blackwell's code for one strip would also run out of registers.
constexpr BlockShape block_of(Engine engine, int architecture) {
  if (engine != Engine::kMma || architecture == 90) return spec_of(engine).block;
  return is_before_hopper(architecture) ? kEvenBlock : kWideBlock;
}

constexpr bool has_engine(int architecture, Engine engine) {
  return engine != Engine::kCpu && spec_of(engine).first_architecture <= architecture &&
         architecture <= spec_of(engine).last_architecture;
}

constexpr bool has_engine(Packing packing, Engine engine) {
  switch (engine) {
    case Engine::kCpu:
    case Engine::kMma:
    case Engine::kWgmma: return true;
    case Engine::kWgmmaWide: return packing == Packing::kFp8ForFp8;
    case Engine::kBlockScaled: return is_block_scaled(packing) || packing == Packing::kFp8ForFp8;
    case Engine::kTcgen05: return !decodes_to_fp8(packing);
  }
  __builtin_unreachable();
}

// What an engine asks of its tiles, for one packing.
struct TileRules {
  Packing packing;
  Operand operand;
  int atom_bytes;
  int math_warps;
  int warp_tokens = 0;  // The most that a warp has accumulators for.
  int warp_strips = 1;
  int strip_multiple = 1;
  int min_token_rows = 1;      // The rows of tokens that a stage has room for, however few there are.
  bool splits_k = false;       // Whether warps that have no strip of their own may share another's K.
  bool splits_tokens = false;  // Or, two to a strip, its tokens.
  bool splits_k_by_warpgroups = false;  // Only where the plan asks.
  // Tokens are the MMA's rows, 64 at a time. A tile then has a power of two of strips, some perhaps empty.
  bool has_tokens_as_rows = false;
  bool may_round_in_epilogue = false;      // FC1's results, for FC2.
  bool has_weights_by_descriptor = false;  // A stage then has all the strips of an atom together.
  bool may_copy_tokens_in_bulk = false;
  // If not zero, an MMA reads this many strips, and a warp whole lines of scales, regardless.
  int read_strips = 0;

  [[nodiscard]] constexpr bool may_split_k() const { return splits_k || splits_k_by_warpgroups; }
  [[nodiscard]] constexpr int max_tokens() const { return (splits_tokens ? 2 : 1) * warp_tokens; }
  // The warps that have strips of their own, in a tile of so many.
  [[nodiscard]] constexpr int strip_warps(int num_strips) const {
    return static_cast<unsigned>(num_strips) / warp_strips;
  }
  // Those that a tile's main loop multiplies. Long loops are compiled for every other width.
  [[nodiscard]] constexpr int loop_octets(int num_octets) const {
    return warp_strips > 1 && num_octets > 6 ? round_up(num_octets, 2) : num_octets;
  }
};

// With more tokens, 99 KiB would hold only one stage of the largest atoms, or the registers would not do.
// Beside tcgen05, wider loops would seldom run.
constexpr int mma_warp_tokens(const PackingTraits& traits, int architecture) {
  if (traits.operand == Operand::kE4m3 || has_engine(architecture, Engine::kTcgen05)) return kFewestMaxTokens;
  const BlockShape block = block_of(Engine::kMma, architecture);
  if (block.math_warps == kMaxTileStrips || traits.is_row_major || traits.has_atom_scales) return 64;
  return block.moves_registers() ? 96 : 80;
}

// FP32 scales take a second set of accumulators, for an atom's own sums. Swizzles start at whole octets.
constexpr TileRules tile_rules(Engine engine, Packing packing, int architecture) {
  const PackingTraits traits = traits_of(packing);
  TileRules rules{packing, traits.operand, atom_shape(packing).bytes,
                  block_of(engine, architecture).math_warps};
  switch (engine) {
    case Engine::kCpu: break;
    case Engine::kMma:
      rules.warp_strips = rules.strip_multiple = kMaxTileStrips / rules.math_warps;
      rules.warp_tokens = mma_warp_tokens(traits, architecture);
      rules.min_token_rows = traits.is_row_major ? kOctetTokens : 1;
      rules.splits_k = true;
      break;
    case Engine::kWgmma:
      rules.warp_tokens = has_second_sums(packing) ? 96 : kFullTileTokens;
      rules.strip_multiple = kWarpgroupStrips, rules.min_token_rows = kOctetTokens;
      rules.splits_k_by_warpgroups = rules.may_copy_tokens_in_bulk = true;
      // The results take room from the ring, which costs other operands more than their quantize tasks do.
      rules.may_round_in_epilogue = traits.operand == Operand::kE4m3;
      break;
    case Engine::kWgmmaWide:
      rules.warp_tokens = kFullTileTokens;
      rules.strip_multiple = 2, rules.min_token_rows = kOctetTokens;
      rules.has_tokens_as_rows = rules.may_round_in_epilogue = rules.has_weights_by_descriptor = true;
      break;
    case Engine::kBlockScaled:
      rules.operand = traits.block_scaled_operand.value_or(traits.operand);
      rules.warp_tokens = traits.has_atom_scales ? 64 : kFullTileTokens;
      rules.splits_k = rules.splits_tokens = true;
      break;
    case Engine::kTcgen05:
      rules.operand = traits.block_scaled_operand.value_or(traits.operand);
      rules.warp_tokens = tcgen05::column_plan(packing).max_tokens;
      rules.strip_multiple = kWarpgroupStrips, rules.min_token_rows = kOctetTokens;
      rules.has_weights_by_descriptor = tcgen05::form_of(packing).source == tcgen05::Source::kSharedMemory;
      rules.may_copy_tokens_in_bulk = token_bytes(rules.operand) == kLineBytes;
      rules.read_strips = rules.has_weights_by_descriptor ? tcgen05::kMmaStrips : 0;
      break;
  }
  return rules;
}

}  // namespace moesaic
