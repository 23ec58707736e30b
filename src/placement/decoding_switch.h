#pragma once

#include <algorithm>
#include <cstddef>

namespace overspill {

// Says when a model should be arranged for decoding: from the start, and again after some passes
// without gradients. Each switch moves weights, so the wait doubles, up to a limit, when decoding
// did not last.
class DecodingSwitch {
 public:
  [[nodiscard]] bool is_on() const { return is_on_; }

  // Something needs gradients, or whole weights.
  void interrupt() {
    if (is_on_) wait_ = passes_ < kLastingPasses ? std::min(2 * wait_ + 1, kLongestWait) : 1;
    is_on_ = false;
    passes_ = 0;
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
};

}  // namespace overspill
