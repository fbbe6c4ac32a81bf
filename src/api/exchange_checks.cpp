#include "api/exchange_checks.h"

#include <algorithm>
#include <bit>
#include <string>

#include "common/message.h"
#include "common/names.h"
#include "plan/launch_plan.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

constexpr double kMaxTimeoutSeconds = 1e6;

void check_range(const char* name, int64_t value, int64_t least, int64_t most, const char* remedy = "") {
  if (value < least || value > most)
    refuse(name, " is ", value, ", but must be from ", least, " to ", most, ".", value > most ? remedy : "");
}

std::string name_ranks(uint32_t bits) {
  std::string names = std::has_single_bit(bits) ? "rank " : "ranks ";
  for (; bits != 0; bits &= bits - 1)
    names += message(std::countr_zero(bits), std::has_single_bit(bits) ? "" : ", ");
  return names;
}

}  // namespace

void check_exchange(const ExchangeConfig& config) {
  check_range("num_ranks", config.num_ranks, 1, kMaxRanks,
              " Use a collective library around the local layer.");
  check_range("hidden", config.hidden, 1, kMaxFeatures);
  check_range("top_k", config.top_k, 1, kMaxTopK);
  check_range("max_tokens", config.max_tokens, 1, kMaxRankTokens, " Split the batch.");
  if (!(config.timeout_seconds > 0) || config.timeout_seconds > kMaxTimeoutSeconds) {
    refuse("timeout is ", config.timeout_seconds, ", but must be above 0 and at most ", kMaxTimeoutSeconds,
           " seconds.");
  }
}

void check_spread_options(int64_t hidden, bool deterministic, InputFormat combine_format,
                          const ExchangeConfig& exchange) {
  if (hidden != exchange.hidden) {
    refuse("The layer's hidden size is ", hidden, ", but the exchange's is ", exchange.hidden,
           ". Make an exchange for it.");
  }
  if (!deterministic)
    refuse("deterministic is off, but results from other ranks are always added in order. Leave it on.");
  if (combine_format == InputFormat::kNone) return;
  if (combine_format != InputFormat::kMxfp8 && combine_format != InputFormat::kNvfp4)
    refuse("combine_format is '", combine_format,
           "', but must be mxfp8 or nvfp4. Leave it unset for 16 bits.");
  if (hidden % block_size(combine_format) != 0) {
    refuse("combine_format is '", combine_format, "', but that needs a hidden size that is a multiple of ",
           block_size(combine_format), ", not ", hidden, ". Leave it unset.");
  }
}

void check_spread_layer(const LayerSpec& local, const PlanOptions& options, const ExchangeConfig& exchange,
                        int rank, const ExpertParallelConfig& config) {
  check_spread_options(local.layout.hidden, options.deterministic, config.combine_format, exchange);
  if (std::ssize(config.expert_counts) != exchange.num_ranks) {
    refuse("expert_counts has ", config.expert_counts.size(), " entries, but must have one for each of the ",
           exchange.num_ranks, " ranks.");
  }
  for (const int64_t count : config.expert_counts)
    check_range("A rank's count of experts", count, 1, kMaxExperts);
  if (config.expert_counts[rank] != local.layout.num_experts) {
    refuse("expert_counts[", rank, "] is ", config.expert_counts[rank], ", but must be this rank's ",
           local.layout.num_experts, " experts.");
  }
  if (config.rounds_before_sending &&
      (local.input_format == InputFormat::kNone || local.has_expert_input_scales)) {
    refuse("rounds_before_sending is set, but the layer has ",
           local.has_expert_input_scales ? "an input scale for each expert" : "no input format",
           ". Leave it unset.");
  }
}

void check_rank_tokens(int64_t num_tokens, const ExchangeConfig& exchange) {
  if (num_tokens >= 0 && num_tokens <= exchange.max_tokens) return;
  refuse("This rank has ", num_tokens, " tokens, but the exchange takes from 0 to ", exchange.max_tokens,
         ". Make it with a larger max_tokens, or split the batch.");
}

CheckedCall start_spread_call(const LayerSpec& local, Device device, const ExchangeConfig& exchange,
                              const MoeInputs& inputs) {
  if (is_given(inputs.quantized_x.data))
    refuse("x is quantised, but tokens are rounded as they are sent. Pass 16-bit ones.");
  if (is_given(inputs.expert_map))
    refuse("expert_map is given, but ranks hold consecutive runs of ids. Leave it empty.");
  CheckedCall call(local, device);
  call.add_tokens(inputs.x, {}, {local.dtype});
  call.add_routing(inputs);
  check_rank_tokens(call.batch().num_tokens, exchange);
  if (call.batch().top_k != exchange.top_k) {
    refuse("topk_ids has ", call.batch().top_k, " slots for each token, but the exchange has ",
           exchange.top_k, ". Make an exchange with that top_k.");
  }
  return call;
}

void throw_if_failed(Flag verdict, const ExchangeConfig& config) {
  constexpr const char* kConsequence =
      " That call's output is NaN, as are later ones', until every rank calls reset().";
  if (verdict.outcome == Outcome::kMissing) {
    throw TimeoutError(message("A call gave up on ", name_ranks(verdict.detail),
                               ", which did not come within the timeout (", config.timeout_seconds,
                               " s here).", kConsequence));
  }
  if (verdict.outcome == Outcome::kOutOfStep) {
    throw std::runtime_error(
        message("A call found ", name_ranks(verdict.detail),
                " out of step: in another layer, or with another type of token or stored input scale.",
                kConsequence));
  }
}

}  // namespace moesaic
