#pragma once

#include <algorithm>
#include <cstddef>

#include "base/bytes.h"
#include "optim/state_layout.h"

namespace overspill {

// The part of the RAM budget through which transfers and the update pass. It is counted in 64
// units, and takes an eighth of the budget within fixed limits.
struct Staging {
  static constexpr std::size_t kTransferBuffers = 8;  // Of 2 units.
  static constexpr std::size_t kUpdateBuffers = 6;    // Of 8 units.
  static constexpr std::size_t kUnits = 64;
  static constexpr std::size_t kLeastUnitBytes = 2 * kPageBytes;
  static constexpr std::size_t kMostUnitBytes = 4 * kMiB;

  // Buffers need be no larger than the largest tensor.
  static Staging within(std::size_t ram_bytes, std::size_t largest_elements) {
    const std::size_t useful = round_up(2 * largest_elements, kLeastUnitBytes);
    const std::size_t affordable = round_down(ram_bytes / 8 / kUnits, kLeastUnitBytes);
    return {std::clamp(std::min(useful, affordable), kLeastUnitBytes, kMostUnitBytes)};
  }

  static std::size_t most_bytes_within(std::size_t ram_bytes) {
    return std::clamp(padded(ram_bytes / 8), kUnits * kLeastUnitBytes, kUnits * kMostUnitBytes);
  }

  // The smallest RAM budget that leaves `bytes` beside its staging, as every larger one does.
  static std::size_t budget_leaving(std::size_t bytes) {
    return bytes + std::clamp(padded(ceil_div(bytes, 7)), kUnits * kLeastUnitBytes,
                              kUnits * kMostUnitBytes);
  }

  [[nodiscard]] std::size_t transfer_buffer_bytes() const { return 2 * unit_bytes; }
  [[nodiscard]] std::size_t update_buffer_bytes() const { return 8 * unit_bytes; }
  [[nodiscard]] std::size_t activation_piece_bytes() const { return 4 * unit_bytes; }
  [[nodiscard]] std::size_t chunk_elements(DType moments_dtype) const {
    return StateLayout::chunk_elements_for(update_buffer_bytes() / kUpdateBytesPerElement,
                                           moments_dtype);
  }
  [[nodiscard]] std::size_t bytes(bool with_update) const {
    return kTransferBuffers * transfer_buffer_bytes() +
           (with_update ? kUpdateBuffers * update_buffer_bytes() : 0);
  }

  std::size_t unit_bytes = kLeastUnitBytes;
};

}  // namespace overspill
