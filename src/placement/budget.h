#pragma once

#include <cstddef>
#include <optional>

#include "engine/engine.h"
#include "placement/placement.h"

namespace overspill {

// One tier's memory, as an engine finds it.
struct Supply {
  std::size_t total_bytes = 0;
  std::size_t available_bytes = 0;  // Free, or held by this engine already.
};

std::size_t least_budget(Tier tier, const Workload& workload);

// The budget to use on `tier`: the one given, or a share of what is available that leaves room for
// activations. Throws BudgetError if the machine has less, or if the workload needs more.
// `reserved_bytes` count in the budget, and are left out of the result.
std::size_t settle_budget(Tier tier, std::optional<std::size_t> given, Supply supply,
                          const Workload& workload, std::size_t reserved_bytes = 0);

// About the most that one block of weights may take, for a caller that is choosing blocks.
std::size_t room_for_a_block(const EngineOptions& options);

}  // namespace overspill
