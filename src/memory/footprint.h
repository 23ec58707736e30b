#pragma once

#include <cstddef>

#include "base/bytes.h"
#include "base/types.h"

namespace overspill {

inline constexpr std::size_t kHugePageBytes = 2 * kMiB;

// What an allocation really takes. The CUDA driver serves large ones in whole huge pages.
constexpr std::size_t footprint(Tier tier, std::size_t bytes) {
  return round_up(bytes, tier == Tier::kGpu && bytes > kMiB ? kHugePageBytes : kPageBytes);
}

// The largest allocation whose footprint is at most `room` bytes.
constexpr std::size_t largest_within(Tier tier, std::size_t room) {
  if (tier != Tier::kGpu || room <= kMiB) return round_down(room, kPageBytes);
  return room < kHugePageBytes ? kMiB : round_down(room, kHugePageBytes);
}

}  // namespace overspill
