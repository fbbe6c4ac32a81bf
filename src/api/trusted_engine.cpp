#include "api/trusted_engine.h"

#include <ostream>
#include <stdexcept>
#include <utility>

#include "common/message.h"
#include "format/packings.h"
#include "plan/engines.h"

namespace moesaic {

std::optional<Engine> EngineTrust::engine_for(Packing packing, std::optional<Engine> asked,
                                              const DeviceSpec& gpu, int device_idx) {
  // With FP32 scales, block_scaled runs no instruction that mma does not.
  if (!is_block_scaled(packing) || !has_engine(gpu.architecture, Engine::kBlockScaled) ||
      asked == Engine::kMma)
    return asked;
  const std::scoped_lock lock(mutex_);
  if (!verdicts_.contains(device_idx))
    verdicts_[device_idx] = {find_wrong_answer(answer_(known_questions(), device_idx))};
  auto& [wrong_answer, has_warned] = verdicts_[device_idx];
  if (!wrong_answer) return asked;

  const std::string fault = message(
      "block_scaled fails its known-answer test on cuda:", device_idx, ", ", gpu.name, ": ", *wrong_answer,
      ". Please run `moesaic doctor`, and paste its report into an issue on moesaic's tracker.");
  if (asked) throw std::runtime_error(message(fault, " Until then, use engine 'mma'."));
  if (!std::exchange(has_warned, true)) {
    warnings_ << "moesaic: warning: " << fault << " Layers on this GPU use the slower mma engine instead.\n";
  }
  return Engine::kMma;
}

}  // namespace moesaic
