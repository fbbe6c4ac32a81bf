#include "api/trusted_engine.h"

#include <ostream>
#include <stdexcept>
#include <utility>

#include "common/message.h"
#include "common/names.h"
#include "format/packings.h"
#include "plan/engines.h"

namespace moesaic {
namespace {

// The one whose instructions no card has run for us, if the layer may use it. A GPU has at most one.
std::optional<Engine> untried_engine(Packing packing, const DeviceSpec& gpu) {
  // With FP32 scales, block_scaled runs no instruction that mma does not.
  if (has_engine(gpu.architecture, Engine::kBlockScaled) && is_block_scaled(packing))
    return Engine::kBlockScaled;
  if (has_engine(gpu.architecture, Engine::kTcgen05) && has_engine(packing, Engine::kTcgen05))
    return Engine::kTcgen05;
  return std::nullopt;
}

}  // namespace

std::optional<std::string> EngineTrust::test(Engine engine, int device_idx) {
  const WarpTest answers = answer_(known_questions(), device_idx);
  if (auto wrong = find_wrong_conversion(answers)) return wrong;
  if (engine == Engine::kBlockScaled) return find_wrong_sum(answers);
  return tcgen05::find_wrong_answer(
      [&](const tcgen05::Question& question) { return answer_by_tcgen05_(question, device_idx); });
}

std::optional<Engine> EngineTrust::engine_for(Packing packing, std::optional<Engine> asked,
                                              const DeviceSpec& gpu, int device_idx) {
  const std::optional<Engine> engine = untried_engine(packing, gpu);
  if (!engine || asked == Engine::kMma) return asked;
  const std::scoped_lock lock(mutex_);
  if (!verdicts_.contains(device_idx)) verdicts_[device_idx] = {test(*engine, device_idx)};
  auto& [wrong_answer, has_warned] = verdicts_[device_idx];
  if (!wrong_answer) return asked;

  const std::string fault = message(
      *engine, " fails its known-answer test on cuda:", device_idx, ", ", gpu.name, ": ", *wrong_answer,
      ". Please run `moesaic doctor`, and paste its report into an issue on moesaic's tracker.");
  if (asked) throw std::runtime_error(message(fault, " Until then, use engine 'mma'."));
  if (!std::exchange(has_warned, true)) {
    warnings_ << "moesaic: warning: " << fault << " Layers on this GPU use the slower mma engine instead.\n";
  }
  return Engine::kMma;
}

}  // namespace moesaic
