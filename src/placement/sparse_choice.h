#pragma once

#include <cstddef>
#include <span>

#include "placement/placement.h"

namespace overspill {

// Whether a token takes less of the disk's time if only the neurons that fire are read, than if all
// that does not fit is streamed. `workload` is of decoding from a pack, without predictors.
struct SparseChoice {
  const Workload& workload;
  std::size_t room_bytes;  // On the GPU and in RAM together.
  // The fraction of neurons that fire for any of the last 1, 2, 4, ... tokens.
  std::span<const double> window_fractions;

  // For each token.
  [[nodiscard]] double dense_bytes() const;
  [[nodiscard]] double streamed_bytes() const;
  [[nodiscard]] double missed_records() const;

  [[nodiscard]] bool favours_records(double bytes_per_second, double records_per_second) const;
};

}  // namespace overspill
