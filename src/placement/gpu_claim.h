#pragma once

#include <cstddef>
#include <optional>

#include "base/types.h"

namespace overspill {

// Learns what an automatic GPU budget can be: whatever the caller's activations leave.
//
// It sees only the room, which is the card's free memory plus the engine's own. The caller is
// expected to cache what it frees, as PyTorch does, so that a sample after a peak still shows it.
// Not thread-safe.
class GpuClaim {
 public:
  void observe(std::size_t room_bytes, std::size_t held_bytes);

  // Another model is about to begin its first pass of this kind, so what was measured may not hold.
  void meet_model(bool with_gradients);
  // `holds_all` says that nothing has spilled from the GPU. Returns
  // whether the pass is larger than any measured, and so will be measured.
  bool begin_pass(const Pass& pass, bool holds_all);
  // The passes begun have had their backward pass.
  void conclude();
  void note_out_of_memory() { ran_out_ = true; }

  [[nodiscard]] bool measuring() const { return measuring_.has_value(); }
  // Unset until a room has been observed and a pass begun.
  [[nodiscard]] std::optional<std::size_t> budget() const;
  // No prediction takes this much away, or there would be no room to fetch ahead.
  [[nodiscard]] std::size_t least_ceiling() const { return most_room_ / 16; }
  // How far the engine may be over the budget before it has to move anything.
  [[nodiscard]] std::size_t tolerance() const { return margin() / 2; }

 private:
  [[nodiscard]] std::size_t need() const { return most_room_ - least_room_; }
  [[nodiscard]] std::size_t margin() const;

  std::size_t most_room_ = 0;
  std::size_t least_room_ = 0;
  std::size_t held_ = 0;
  std::optional<Pass> largest_;  // Of those measured.
  std::optional<Pass> measuring_;
  std::optional<std::size_t> ceiling_;  // What the passes begun are predicted to leave.
  bool is_wary_ = false;  // The first pass with gradients is running, on a card that is short.
  bool ran_out_ = false;
};

}  // namespace overspill
