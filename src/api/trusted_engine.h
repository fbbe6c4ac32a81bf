// Keeps a layer off block_scaled or tcgen05 on a card that does not compute what that engine was written for.
#pragma once

#include <functional>
#include <iosfwd>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "format/known_answers.h"
#include "format/tcgen05_answers.h"
#include "moesaic/plan.h"

namespace moesaic {

// Tests each device once, and warns of each once.
class EngineTrust {
 public:
  using Answerer = std::function<WarpTest(const WarpTest& questions, int device_idx)>;
  using Tcgen05Answerer = std::function<tcgen05::Answer(const tcgen05::Question& question, int device_idx)>;

  EngineTrust(Answerer answer, Tcgen05Answerer answer_by_tcgen05, std::ostream& warnings)
      : answer_(std::move(answer)), answer_by_tcgen05_(std::move(answer_by_tcgen05)), warnings_(warnings) {}

  // The engine to plan with, in place of `asked`. Throws std::runtime_error if one that was asked for by
  // name fails its test.
  std::optional<Engine> engine_for(Packing packing, std::optional<Engine> asked, const DeviceSpec& gpu,
                                   int device_idx);

 private:
  struct Verdict {
    std::optional<std::string> wrong_answer;
    bool has_warned = false;
  };

  std::optional<std::string> test(Engine engine, int device_idx);

  Answerer answer_;
  Tcgen05Answerer answer_by_tcgen05_;
  std::ostream& warnings_;
  std::mutex mutex_;
  std::map<int, Verdict> verdicts_;  // By device.
};

}  // namespace moesaic
