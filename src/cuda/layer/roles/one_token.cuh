// One token's pairs need no sorting: its live slots are the rows, in order, and each is a row tile. So the
// scheduler finds them by itself, with no barrier.
#pragma once

#include <cstdint>

#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"

namespace moesaic::gpu {

class OneToken {
 public:
  // A router with nothing to leave out fills every slot. The first task can then be worked out while it runs.
  template <BlockShape kShape>
  __device__ int num_rows(const LayerParams& params, SharedState<kShape>& shared) {
    if (params.routes() && !params.router.call.slots.may_be_empty()) return params.call.top_k;
    wait(params, shared);
    return __popc(__ballot_sync(ptx::kAllLanes, row_ != kNoRow));
  }

  // Also fills the block's routes. The other roles see them with their first task.
  template <BlockShape kShape>
  __device__ void wait(const LayerParams& params, SharedState<kShape>& shared) {
    if (row_ != kUnknown) return;
    if (params.routes()) shared.counted.wait(0);
    const int lane = ptx::lane_idx();
    expert_idx_ = first_tokens_expert(params, shared);
    const uint32_t live = __ballot_sync(ptx::kAllLanes, expert_idx_ != kNoExpert);
    row_ = expert_idx_ != kNoExpert ? __popc(live & ((1U << lane) - 1)) : kNoRow;
    shared.token_of_row[lane] = 0, shared.row_of_pair[lane] = row_;
  }

  [[nodiscard]] __device__ int expert_of(int row) const {
    return __reduce_max_sync(ptx::kAllLanes, row_ == row ? expert_idx_ : 0);
  }

 private:
  static constexpr int kUnknown = -1;
  int row_ = kUnknown, expert_idx_ = kNoExpert;  // Of the lane's slot.
};

}  // namespace moesaic::gpu
