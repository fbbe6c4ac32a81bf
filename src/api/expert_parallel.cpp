#include "moesaic/expert_parallel.h"

#include <algorithm>
#include <atomic>

#include "api/bound_layer.h"
#include "api/device.h"
#include "api/exchange_checks.h"
#include "common/build_info.h"
#include "common/message.h"
#include "common/names.h"
#include "cuda/exchange.h"
#include "cuda/layer.h"
#include "plan/exchange.h"
#include "plan/launch_plan.h"

namespace moesaic {
namespace {

ExchangeLayout layout_of(const ExchangeConfig& config) {
  check_exchange(config);
  return exchange_layout(config.num_ranks * config.max_tokens, static_cast<int>(config.hidden),
                         static_cast<int>(config.top_k));
}

// A kernel may write it at any time.
std::atomic_ref<Flag> failure_of(const ExchangeSpec& spec) { return std::atomic_ref(*spec.failure); }

}  // namespace

struct Exchange::State {
  ExchangeConfig config;
  Device device;
  ExchangeSpec spec;
};

int64_t Exchange::buffer_bytes(const ExchangeConfig& config) { return layout_of(config).bytes; }

Exchange::Exchange(const ExchangeConfig& config, int rank, const std::vector<void*>& buffers, Device device) {
  ExchangeSpec spec{
      .num_ranks = static_cast<int>(config.num_ranks), .rank = rank, .layout = layout_of(config)};
  spec.timeout_ns = static_cast<uint64_t>(config.timeout_seconds * 1e9);
  if (rank < 0 || rank >= config.num_ranks)
    refuse("rank is ", rank, ", but must be from 0 to ", config.num_ranks - 1, ".");
  if (std::ssize(buffers) != config.num_ranks) {
    refuse("buffers has ", buffers.size(), " pointers, but must have one for each of the ", config.num_ranks,
           " ranks.");
  }
  for (int idx = 0; void* buffer : buffers) {
    if (buffer == nullptr || reinterpret_cast<uintptr_t>(buffer) % kWorkspaceAlignment != 0) {
      refuse("buffers[", idx, "] is ", buffer, ", but must be an address that is a multiple of ",
             kWorkspaceAlignment, ".");
    }
    spec.buffers.at(idx++) = static_cast<std::byte*>(buffer);
  }
  if (device.type != DeviceType::kCuda) {
    refuse(
        "device is the CPU, but ranks write to each other's buffers only from GPUs. Use a collective library "
        "around the local layer.");
  }
  check_usable(device);
  if constexpr (build::kWithCuda) spec.failure = gpu::new_failure_flag(device.index);
  state_ = std::make_shared<const State>(State{config, device, spec});
}

// Without CUDA there can be no Exchange to call these on.

void Exchange::reset([[maybe_unused]] Stream stream) const {
  if constexpr (build::kWithCuda) gpu::clear_buffer(state_->spec, state_->device.index, stream);
  failure_of(state_->spec).store({});
}

void Exchange::greet([[maybe_unused]] Stream stream) const {
  if constexpr (build::kWithCuda) gpu::greet_ranks(state_->spec, state_->device.index, stream);
}

bool Exchange::has_heard_all([[maybe_unused]] Stream stream) const {
  ExchangeHeader header{};
  if constexpr (build::kWithCuda) header = gpu::read_header(state_->spec, state_->device.index, stream);
  return std::ranges::count(header.greetings, 1) == state_->spec.num_ranks;
}

void Exchange::check() const { throw_if_failed(failure_of(state_->spec).load(), state_->config); }

struct ExpertParallelMoe::State {
  std::shared_ptr<const BoundLayer> layer;
  Exchange exchange;
  ExchangeConfig limits;
  ExchangeSpec spec;

  // A rank with no tokens of its own may still get others'.
  [[nodiscard]] Batch planned_batch(int64_t num_tokens) const {
    return {std::max<int64_t>(num_tokens, 1), limits.top_k};
  }
  [[nodiscard]] LaunchPlan launch_plan(Batch batch, CallTraits traits = {}) const {
    traits.most_arrivals = limits.num_ranks * limits.max_tokens;
    return plan_launch(layer->spec(), batch, layer->device_spec(), layer->options(), traits);
  }
};

ExpertParallelMoe::ExpertParallelMoe(const Moe& local, const Exchange& exchange,
                                     const ExpertParallelConfig& config) {
  const BoundLayer& layer = *local.layer_;
  auto [limits, device, spec] = *exchange.state_;
  if (layer.device() != device)
    refuse("The layer is on ", layer.device(), ", but the exchange is on ", device,
           ". Build them on one GPU.");
  check_spread_layer(layer.spec(), layer.options(), limits, spec.rank, config);
  for (int rank = 0; rank < spec.num_ranks; ++rank)
    spec.first_experts.at(rank + 1) =
        static_cast<uint16_t>(spec.first_experts.at(rank) + config.expert_counts[rank]);
  spec.token_format = config.rounds_before_sending ? layer.spec().input_format : InputFormat::kNone;
  spec.result_format = config.combine_format;
  spec.tag = uint32_t{config.layer_id} << 16 | static_cast<uint32_t>(layer.spec().dtype) << 8 |
             static_cast<uint32_t>(spec.token_format) << 4 | static_cast<uint32_t>(spec.result_format);
  state_ = std::make_shared<const State>(State{local.layer_, exchange, limits, spec});
}

Plan ExpertParallelMoe::plan(int64_t num_tokens) const {
  check_rank_tokens(num_tokens, state_->limits);
  const Batch batch = state_->planned_batch(num_tokens);
  Plan result = summarize(state_->launch_plan(batch), state_->layer->spec(), batch);
  result.workspace_bytes = with_alignment_slack(result.workspace_bytes);
  return result;
}

void ExpertParallelMoe::run(const TensorView& packed, const MoeInputs& inputs, const TensorView& out,
                            const TensorView& workspace, [[maybe_unused]] Stream stream) const {
  state_->exchange.check();
  const BoundLayer& layer = *state_->layer;
  CheckedCall call = start_spread_call(layer.spec(), layer.device(), state_->limits, inputs);
  call.add_packed(packed);
  call.add_out(out, layer.spec().dtype);
  const LayerCall arrivals = call_on_arrivals(call.call(), layer.spec(), state_->spec);
  const LaunchPlan launch =
      state_->launch_plan(state_->planned_batch(call.batch().num_tokens), traits_of(arrivals, layer.spec()));
  call.add_workspace(workspace, launch.workspace.bytes);
  if constexpr (build::kWithCuda)
    gpu::run_layer(layer.spec(), launch, call.call(), layer.device().index, stream, &state_->spec);
}

}  // namespace moesaic
