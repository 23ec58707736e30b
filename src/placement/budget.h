#pragma once

#include <cstddef>
#include <optional>

#include "placement/options.h"
#include "placement/placement.h"

namespace overspill {

// One tier's memory, as a pool finds it.
struct Supply {
  std::size_t total_bytes = 0;
  std::size_t available_bytes = 0;  // Free, or held by this pool already.
};

struct Supplies {
  Supply gpu;
  Supply ram;
};

// Shares out the one memory of a machine whose GPU has none of its own, so that it counts once.
Supplies divide_shared_memory(Supply both, const Budgets& given);

// A share of what is available that leaves room for activations, and for the process itself.
std::size_t automatic_budget(Tier tier, std::size_t available_bytes, const Workload& workload);

std::size_t least_budget(Tier tier, const Workload& workload);

// The budget to use on `tier`: the one given, or the automatic one. Throws BudgetError if the
// machine has less, or if the workload needs more.
// `reserved_bytes` count in the budget, and are left out of the result.
std::size_t settle_budget(Tier tier, std::optional<std::size_t> given, Supply supply,
                          const Workload& workload, std::size_t reserved_bytes = 0);

// Whether weights that a model gains, such as adapters, can keep their own memory and only count in
// the budget where it computes. That is faster than leasing them.
bool caller_may_keep(std::size_t weight_bytes, std::size_t budget_bytes, const Workload& workload);

// The RAM budget that blocks are chosen for, if the real one is automatic.
std::size_t ram_for_blocks(std::size_t available_bytes);

// About the most that one block of weights may take, for a caller that is choosing blocks.
std::size_t room_for_a_block(const PoolOptions& options);

}  // namespace overspill
