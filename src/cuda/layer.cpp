#include "cuda/layer.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/counters.h"
#include "cuda/gemv.h"
#include "cuda/launch.h"
#include "cuda/layer/params.h"
#include "cuda/runtime.h"
#include "cuda/tensor_map.h"
#include "plan/devices.h"

namespace moesaic::gpu {
namespace {

const void* layer_kernel(Packing packing, Engine engine) {
  switch (engine) {
    case Engine::kCpu: break;
    case Engine::kMma: return has_fp8_operands(packing) ? mma_fp8_kernel(packing) : mma_kernel(packing);
    case Engine::kWgmma: return wgmma_kernel(packing);
    case Engine::kWgmmaWide: return wgmma_wide_kernel();
    case Engine::kBlockScaled: return block_scaled_kernel(packing);
    case Engine::kTcgen05: return tcgen05_kernel(packing);
  }
  return nullptr;
}

Rows rows_of(const StridedMatrix& matrix) {
  return {static_cast<std::byte*>(matrix.data), static_cast<uint32_t>(matrix.row_stride * 2)};
}

TileRules rules_of(const LayerParams& params) { return params.plan.rules(params.spec.layout.atom.packing); }

// Of tokens that need no rounding.
DType plain_operand(const LayerParams& params) {
  return rules_of(params).operand == Operand::kFp16 ? DType::kFp16 : DType::kBf16;
}

Store store_of(DType dtype) { return dtype == DType::kFp16 ? Store::kFp16 : Store::kBf16; }

GemmInput input_from(const LayerParams& params, const OperandBuffers& buffers, const GemmLayout& gemm) {
  // Zeros follow the end of a row: a rounded one's to the end of its atom, and others' to that of its vector.
  const bool is_rounded = params.spec.input_format != InputFormat::kNone;
  return {.values = params.rows(buffers.values),
          .scales = params.rows(buffers.scales),
          .valid_bytes = is_rounded ? gemm.num_atoms * token_bytes(rules_of(params).operand) : 2 * gemm.k,
          .is_by_token = false,
          .is_batch = false};
}

GemmInput fc1_input(const LayerParams& params) {
  const ExpertLayout& layout = params.spec.layout;
  GemmInput input = input_from(params, params.plan.workspace.input, layout.fc1);
  input.is_by_token = !layout.is_linear() && !(params.plan.quantizes_input && params.plan.quantizes_each_row);
  if (!params.plan.quantizes_input) input.values = rows_of(params.call.x), input.is_batch = true;
  return input;
}

GemmOutput output_to(const LayerParams& params, Buffer buffer, Store store, Activates activates) {
  return {.rows = params.rows(buffer),
          .k_part_bytes = 0,
          .store = store,
          .activates = activates,
          .is_batch = false};
}

GemmOutput fc1_output(const LayerParams& params) {
  const ExpertLayout& layout = params.spec.layout;
  const WorkspaceLayout& workspace = params.plan.workspace;
  const Activates activates =
      layout.kind == LayerKind::kGatedExperts ? Activates::kGated : Activates::kUngated;
  if (params.plan.rounds_in_epilogue)
    return output_to(params, workspace.intermediate.values, Store::kRounded, activates);
  if (!layout.is_linear() && params.spec.input_format != InputFormat::kNone)
    return output_to(params, workspace.activations, Store::kFp32, activates);
  if (!layout.is_linear()) {
    return output_to(params, workspace.intermediate.values, store_of(plain_operand(params)), activates);
  }
  if (params.plan.k_parts > 1) {
    const Buffer token_parts{workspace.partials.offset, workspace.partials.row_bytes * params.plan.k_parts};
    GemmOutput output = output_to(params, token_parts, Store::kFp32, Activates::kNo);
    output.k_part_bytes = workspace.partials.row_bytes;
    return output;
  }
  const bool is_in_runs =
      is_in_runs_of(rules_of(params).has_tokens_as_rows ? 8 : 2, params.call.out, layout.intermediate);
  return {.rows = rows_of(params.call.out),
          .k_part_bytes = 0,
          .store = is_in_runs ? store_of(params.spec.dtype) : Store::kStridedOut,
          .activates = Activates::kNo,
          .is_batch = true};
}

GemmOutput fc2_output(const LayerParams& params) {
  if (!params.plan.adds_atomically)
    return output_to(params, params.plan.workspace.partials, Store::kBf16, Activates::kNo);
  return {.rows = rows_of(params.call.out),
          .k_part_bytes = 0,
          .store = Store::kAdded,
          .activates = Activates::kNo,
          .is_batch = true};
}

void describe_tokens(LayerParams& params, int gemm_idx) {
  GemmInput& input = params.gemms[gemm_idx].input;
  if (!params.plan.copies_tokens_in_bulk || input.is_by_token) return;
  const TileRules rules = rules_of(params);
  const int num_rows = params.plan.chunk_tokens * params.call.top_k;
  // The copy engine is slow to fill rows beyond the matrix, so a box is no taller than it must be.
  input.box_rows = rules.has_tokens_as_rows
                       ? std::min(kWarpgroupTokens, num_rows)
                       : ceil_div(num_rows, ceil_div(num_rows, params.plan.row_tile_tokens));
  const int64_t row_bytes = input.values.row_bytes;
  params.token_maps[gemm_idx] = swizzled_tensor_map(
      {input.values.data, 1, num_rows, input.valid_bytes / 2, row_bytes * num_rows, row_bytes},
      input.box_rows);
}

// Of `width` values each.
SourceRows source_rows(const StridedMatrix& values, const StridedMatrix& scales, int width) {
  return {values, scales, is_in_vectors(values, width)};
}

OwnBatch own_batch(const LayerCall& call, const ExchangeSpec& exchange, int hidden) {
  const int64_t offset = exchange.layout.results_offset;
  // The ends of results' rows are padded.
  const SourceRows results{exchange.values(offset, exchange.result_format, DType::kBf16),
                           exchange.scales(offset, exchange.result_format), true};
  return {source_rows(call.x, {}, hidden), results, call.topk_ids, call.topk_weights, call.num_tokens};
}

LayerParams params_for(const LayerSpec& spec, const LaunchPlan& plan, const LayerCall& call) {
  const ExpertLayout& layout = spec.layout;
  LayerParams params{};
  params.call = call, params.spec = spec, params.plan = plan;
  const Rows activations = params.rows(plan.workspace.activations);
  params.sources = {source_rows(call.x, call.x_scales, layout.hidden),
                    {{activations.data, activations.row_bytes / 4, 1, DType::kFp32}, {}, true}};
  params.is_out_in_vectors = is_in_vectors(call.out, layout.output_columns());
  params.gemms[0] = {layout.fc1, fc1_input(params), fc1_output(params)};
  params.gemms[1] = {layout.fc2, input_from(params, plan.workspace.intermediate, layout.fc2),
                     fc2_output(params)};
  if (is_before_hopper(plan.architecture)) return params;
  for (int gemm_idx = 0; gemm_idx < (layout.is_linear() ? 1 : 2); ++gemm_idx) {
    describe_tokens(params, gemm_idx);
    const WeightBox box = layout.atom.is_row_major ? WeightBox{rules_of(params).strip_multiple, 1}
                                                   : plan.weight_boxes[gemm_idx];
    params.weight_maps[gemm_idx] = weight_maps(call, layout, params.gemms[gemm_idx].layout, box);
  }
  return params;
}

}  // namespace

void prepare_layer(const LayerSpec& spec, const DeviceSpec& gpu, int device_idx) {
  const DeviceGuard guard(device_idx);
  for (const EngineSpec& row : kEngines) {
    const Engine engine = row.engine;
    if (!has_engine(gpu.architecture, engine) || !has_engine(spec.layout.atom.packing, engine)) continue;
    // This also loads the kernel, which CUDA would otherwise leave to the first launch.
    check(cudaFuncSetAttribute(layer_kernel(spec.layout.atom.packing, engine),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes),
          "load the layer kernel");
  }
  prepare_gemv(spec.layout, gpu);
  reserve_counters(device_idx, /*with_published=*/false);
  if (!spec.layout.is_linear()) reserve_counters(device_idx, /*with_published=*/true);
}

void run_layer(const LayerSpec& spec, const LaunchPlan& plan, const LayerCall& call, int device_idx,
               Stream stream, const ExchangeSpec* exchange, const routing::InLaunch* router) {
  const DeviceGuard guard(device_idx);
  LayerParams params =
      params_for(spec, plan, exchange != nullptr ? call_on_arrivals(call, spec, *exchange) : call);
  if (exchange != nullptr)
    params.exchange = *exchange, params.own = own_batch(call, *exchange, spec.layout.hidden);
  const bool has_waits = !spec.layout.is_linear() || plan.quantizes_input || plan.k_parts > 1;
  if (has_waits || !plan.deals_tasks) {
    params.counters =
        counters_for(device_idx, static_cast<cudaStream_t>(stream), router != nullptr, call.beside);
    if (router != nullptr) params.router = *router, params.published = published_after(params.counters);
    params.row_tile_counters = plan.sorting == Sorting::kByTasks
                                   ? params.workspace<int>(plan.workspace.row_tile_counters)
                                   : params.counters->row_tiles.data();
  }
  // Packed strips are asked for by their tile, which knows their first atoms.
  if (spec.layout.borrows_matrix()) {
    params.prefetches = prefetches_of_linear(call, spec.layout, plan.prefetch_bytes, plan.num_blocks);
  } else if (plan.sorting == Sorting::kInEveryBlock) {
    params.prefetches = prefetches_of_block(call, spec.layout, params.router.product, plan.num_blocks);
  }
  std::array<void*, 1> arguments{&params};
  // A barrier of ranks waits for all of this one's blocks.
  launch(layer_kernel(spec.layout.atom.packing, plan.engine),
         {.num_blocks = plan.num_blocks,
          .num_threads = block_of(plan.engine, plan.architecture).num_threads(),
          .shared_bytes = plan.shared_bytes(),
          .is_cooperative = params.is_expert_parallel()},
         stream, arguments.data(), "launch the layer");
}

}  // namespace moesaic::gpu
