#pragma once

#include <array>
#include <cstddef>

#include "placement/placement.h"

namespace overspill {

using TierBytes = std::array<std::size_t, 3>;  // By Tier.

constexpr std::size_t index_of(Tier tier) { return static_cast<std::size_t>(tier); }

// A placement within whole budgets, and what it takes of each tier.
struct Arrangement {
  Placement placement;
  std::size_t ram_limit_bytes = 0;
  TierBytes needed{};  // With staging and the window, and without weights that stay in their files.
};

// RAM also holds staging and scratch's checksums. Staging keeps its size, so the limit is raised if
// `ram_bytes` has become too small for it.
Arrangement arrange_within(const Workload& workload, std::size_t gpu_bytes, std::size_t ram_bytes,
                           std::size_t staging_bytes);

}  // namespace overspill
