// An expert layer spread over GPUs: dispatch, both GEMMs and combine, in one launch on each rank.
// Experimental: it has run only between ranks that share one GPU.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>
#if __cplusplus >= 202002L
#include <span>
#endif

#include "moesaic/formats.h"
#include "moesaic/moe.h"
#include "moesaic/plan.h"
#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

// A rank did not come to a call in time.
class TimeoutError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The same on every rank, but for the timeout.
struct ExchangeConfig {
  int64_t num_ranks = 0;
  int64_t hidden = 0;
  int64_t top_k = 0;
  int64_t max_tokens = 0;  // On one rank, in one call.
  double timeout_seconds = 60;
};

// One rank's end of the buffers through which a model's layers trade tokens. The caller owns and maps them.
// Every rank makes the same calls in the same order, and no two of a rank's calls may run at once.
class Exchange {
 public:
  // The size of each rank's buffer. Throws std::invalid_argument for a configuration beyond the limits.
  static int64_t buffer_bytes(const ExchangeConfig& config);

  // `buffers` has each rank's, this one's included, as `device` addresses them, and aligned to 256 bytes.
  Exchange(const ExchangeConfig& config, int rank, const std::vector<void*>& buffers, Device device);
#if __cplusplus >= 202002L
  template <class = void>  // So that a list in braces goes to the one above.
  Exchange(const ExchangeConfig& config, int rank, std::span<void* const> buffers, Device device)
      : Exchange(config, rank, std::vector<void*>(buffers.begin(), buffers.end()), device) {}
#endif

  // Clears this rank's buffer: before the first call, and after a failure. All ranks must have ended their
  // calls before any starts this, and ended this before any goes on. Waits for `stream`.
  void reset(Stream stream = nullptr) const;

  // These prove that writes arrive, which on some PCIe boards they do not. After reset(), all ranks greet,
  // and once they have, each asks whether it has heard from all. Both wait for `stream`.
  void greet(Stream stream = nullptr) const;
  [[nodiscard]] bool has_heard_all(Stream stream = nullptr) const;

  // If a call that has ended gave up, and so left NaN in its output, this throws until reset(): TimeoutError,
  // or std::runtime_error where ranks were out of step. It does not wait.
  void check() const;

 private:
  friend class ExpertParallelMoe;
  struct State;
  std::shared_ptr<const State> state_;
};

// The same on every rank.
struct ExpertParallelConfig {
  std::vector<int64_t> expert_counts{};  // Each rank's. Ids run through them in order.
  // Tokens travel in the layer's input format. Any stored scale for it must then be one value on all ranks.
  bool rounds_before_sending = false;
  InputFormat combine_format = InputFormat::kNone;  // Of results on their way home: BF16, kMxfp8 or kNvfp4.
  uint16_t layer_id = 0;                            // Ranks that call layers of different ids are told so.
};

class ExpertParallelMoe {
 public:
  // `local` has this rank's experts.
  ExpertParallelMoe(const Moe& local, const Exchange& exchange, const ExpertParallelConfig& config);

  // For this many tokens here. The workspace has room for every rank's most, so its size is always the same.
  [[nodiscard]] Plan plan(int64_t num_tokens) const;

  // As Moe::run, with ids over all ranks' experts, 16-bit tokens and no expert map. A rank with no tokens
  // calls it too. It starts with Exchange::check(), and launches nothing if it throws.
  void run(const TensorView& packed, const MoeInputs& inputs, const TensorView& out,
           const TensorView& workspace, Stream stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace moesaic
#pragma GCC visibility pop
