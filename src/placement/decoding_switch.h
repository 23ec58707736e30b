#pragma once

#include <algorithm>
#include <cstddef>

namespace overspill {

// Says when a model should be arranged for decoding: from the start, and again after some passes
// without gradients. Each switch moves weights, so the wait doubles, up to a limit, when decoding
// did not last. A model whose own weights are trained decodes only during a pause in that training.
class DecodingSwitch {
 public:
  [[nodiscard]] bool is_on() const { return is_on_; }
  [[nodiscard]] bool pauses_training() const { return pauses_training_; }

  // Something needs gradients, or whole weights.
  void interrupt() {
    if (is_on_) wait_ = passes_ < kLastingPasses ? std::min(2 * wait_ + 1, kLongestWait) : 1;
    is_on_ = pauses_training_ = false;
    passes_ = wasted_bytes_ = 0;
  }

  // Records that no token used have been read, because training's homes keep their stacks whole.
  void note_waste(std::size_t bytes) { wasted_bytes_ += bytes; }

  // Once the waste is as much as a pause would move, so that one which ends at once costs no more
  // than that again. Nothing before the last interruption counts, so a resumed run does the same.
  bool pause_training_if_it_pays(std::size_t moved_bytes) {
    if (wasted_bytes_ == 0 || wasted_bytes_ < moved_bytes) return false;
    is_on_ = pauses_training_ = true;
    return true;
  }

  // A pass without gradients begins.
  void note_pass() {
    if (++passes_ <= wait_ || is_on_) return;
    is_on_ = true;
    passes_ = 1;
  }

 private:
  static constexpr std::size_t kLastingPasses = 8;
  static constexpr std::size_t kLongestWait = 31;

  bool is_on_ = true;
  std::size_t passes_ = 0;  // Since the last switch or interruption.
  std::size_t wait_ = 0;
  bool pauses_training_ = false;
  std::size_t wasted_bytes_ = 0;  // Since the last interruption.
};

}  // namespace overspill
