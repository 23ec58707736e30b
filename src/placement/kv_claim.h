#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "base/bytes.h"

namespace overspill {

// How much of one tier's budget KV caches take from the weights. A pass reads a byte of either
// once, so neither has the better right to it.
struct KvClaim {
  std::size_t budget_bytes = 0;
  std::size_t least_bytes = 0;  // That the weights cannot do without.

  // A caller's tensors of no more than this are not worth moving weights for.
  [[nodiscard]] std::size_t trifle() const { return std::max(kMiB, budget_bytes / 64); }
  [[nodiscard]] std::size_t most() const {
    return round_down(std::min(budget_bytes / 2, saturating_sub(budget_bytes, least_bytes)),
                      kPageBytes);
  }
  // On a CPU, pages leave some of their room to a pass's hidden states and buffers.
  static std::size_t left_to_passes(std::size_t room) { return std::min(room / 4, 512 * kMiB); }
  // It doubles, since each change moves weights.
  [[nodiscard]] std::size_t of(std::size_t tensor_bytes, std::size_t page_bytes) const {
    const std::size_t wanted = page_bytes + (tensor_bytes > trifle() ? tensor_bytes : 0);
    return wanted == 0 ? 0 : std::min(std::bit_ceil(std::max(wanted, trifle())), most());
  }
};

}  // namespace overspill
