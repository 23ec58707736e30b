#include "placement/budget.h"

#include <algorithm>
#include <string>

#include "base/bytes.h"
#include "base/system.h"
#include "memory/allocator.h"
#include "memory/footprint.h"
#include "overspill/error.h"
#include "placement/ram_claim.h"
#include "placement/staging.h"

namespace overspill {
namespace {

std::size_t automatic_percent(Tier tier, const Workload& workload) {
  if (tier != workload.compute_tier) return 85;
  const bool trains = std::ranges::any_of(
      workload.parameters, [](const auto& needs) { return needs.gradient_bytes > 0; });
  return trains ? 50 : 75;
}

}  // namespace

Supplies divide_shared_memory(Supply both, const Budgets& given) {
  // What leaves the GPU for RAM frees nothing, so RAM gets little more than its staging needs.
  const std::size_t unclaimed = saturating_sub(both.available_bytes, given.gpu_bytes.value_or(0));
  const std::size_t host = std::min(
      both.available_bytes, given.ram_bytes.value_or(unclaimed / (given.gpu_bytes ? 2 : 8)));
  // A full card raises an error, but a full host kills the process.
  const std::size_t margin = both.available_bytes / 16;
  return {{both.total_bytes, saturating_sub(both.available_bytes, host + margin)},
          {both.total_bytes, host}};
}

std::size_t automatic_budget(Tier tier, std::size_t available_bytes, const Workload& workload) {
  std::size_t share = available_bytes / 100 * automatic_percent(tier, workload);
  // Behind a GPU, what the rest of the process needs in RAM grows little with the machine.
  if (tier == Tier::kRam && workload.compute_tier == Tier::kGpu) {
    const std::size_t enough = std::max(4 * kGiB, available_bytes / 16);
    share = std::max(share, saturating_sub(available_bytes, enough));
  }
  return tier == Tier::kRam ? std::min(share, ram_left_by(0, available_bytes)) : share;
}

std::size_t least_budget(Tier tier, const Workload& workload) {
  const std::size_t in_use = tier == workload.compute_tier ? least_compute_bytes(workload) : 0;
  return tier == Tier::kRam ? Staging::budget_leaving(in_use) : in_use;
}

std::size_t settle_budget(Tier tier, std::optional<std::size_t> given, Supply supply,
                          const Workload& workload, std::size_t reserved_bytes) {
  const std::size_t least = least_budget(tier, workload) + reserved_bytes;
  const std::string name = tier_name(tier);
  const std::string remedy =
      " The smallest budget that works is " + name + "=\"" + format_bytes(least) + "\".";

  if (!given) {
    if (least > supply.available_bytes) {
      throw BudgetError("only " + format_bytes(supply.available_bytes) + " of " + name +
                        " memory is free, and this model needs " + format_bytes(least) +
                        " at a time. Free some memory." + remedy);
    }
    return std::max(least, automatic_budget(tier, supply.available_bytes, workload)) -
           reserved_bytes;
  }
  if (*given > supply.total_bytes) {
    throw BudgetError("the " + name + " budget is " + format_bytes(*given) +
                      ", but this process can have only " + format_bytes(supply.total_bytes) +
                      ". Lower it, or leave it as \"auto\"." + remedy);
  }
  if (*given < least) {
    throw BudgetError("the " + name + " budget is " + format_bytes(*given) +
                      ", but this model needs " + format_bytes(least) + " at a time." + remedy);
  }
  return *given - reserved_bytes;
}

bool caller_may_keep(std::size_t weight_bytes, std::size_t budget_bytes, const Workload& workload) {
  const std::size_t least = least_budget(workload.compute_tier, workload);
  // With room for gradients, in case they are trained later.
  return 2 * weight_bytes <= std::min(budget_bytes / 8, saturating_sub(budget_bytes, least));
}

// A weight that is not tiled needs room in the budget, and up to twice that for its gradient.
std::size_t ram_for_blocks(std::size_t available_bytes) { return available_bytes / 5; }

std::size_t room_for_a_block(const PoolOptions& options) {
  if (options.gpu) {
    return largest_within(Tier::kGpu,
                          options.budgets.gpu_bytes.value_or(options.gpu_allowance_bytes / 2));
  }
  const std::size_t budget = options.budgets.ram_bytes.value_or(
      std::min(options.ram_allowance_bytes,
               ram_for_blocks(host_memory().available_bytes / ranks_on_machine())));
  return round_down(saturating_sub(budget, Staging::most_bytes_within(budget)), kPageBytes);
}

}  // namespace overspill
