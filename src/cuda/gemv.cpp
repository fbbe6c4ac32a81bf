#include "cuda/gemv.h"

#include "cuda/gemv/params.h"
#include "cuda/launch.h"

namespace moesaic::gpu {

void prepare_gemv(const ExpertLayout& layout, const DeviceSpec& gpu) {
  if (!has_gemv(layout.atom.packing)) return;
  check(cudaFuncSetAttribute(gemv_kernel(layout), cudaFuncAttributeMaxDynamicSharedMemorySize,
                             gpu.shared_bytes),
        "load the layer kernel");
}

void run_gemv(const LayerSpec& spec, const GemvPlan& plan, const LayerCall& call, int device_idx,
              Stream stream, const routing::InLaunch* router) {
  constexpr int kLinearPrefetchBytes = 16 << 10;
  const DeviceGuard guard(device_idx);
  const ExpertLayout& layout = spec.layout;
  GemvParams params{};
  params.call = call, params.spec = spec, params.plan = plan;
  params.matrices = {layout.fc1, layout.fc2};
  params.has_tokens_in_vectors = is_in_vectors(call.x, layout.hidden);
  const WeightBox box{layout.atom.is_row_major && !is_before_hopper(plan.architecture) ? 1 : 0, 1};
  params.weight_maps[0] = weight_maps(call, layout, layout.fc1, box);
  if (layout.is_linear()) {
    params.prefetches = prefetches_of_linear(call, layout, kLinearPrefetchBytes, plan.num_blocks);
  } else {
    params.weight_maps[1] = weight_maps(call, layout, layout.fc2, box);
    params.counters =
        counters_for(device_idx, static_cast<cudaStream_t>(stream), /*with_published=*/true, call.beside);
    params.published = published_after(params.counters);
    if (router != nullptr) params.product = router->product, params.router = router->call;
    params.prefetches = prefetches_of_block(call, layout, params.product, plan.num_blocks);
  }
  void* argument = &params;
  launch(gemv_kernel(layout), {plan.num_blocks, kGemvWarps * kWarpLanes, plan.shared_bytes}, stream,
         &argument, "launch the layer");
}

}  // namespace moesaic::gpu
