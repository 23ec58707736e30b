#include "placement/budget.h"

#include <algorithm>
#include <string>

#include "base/bytes.h"
#include "base/system.h"
#include "memory/allocator.h"
#include "memory/footprint.h"
#include "overspill/error.h"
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
    return std::max(least, supply.available_bytes / 100 * automatic_percent(tier, workload)) -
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

std::size_t room_for_a_block(const EngineOptions& options) {
  if (options.gpu) {
    return largest_within(Tier::kGpu,
                          options.budgets.gpu_bytes.value_or(options.gpu_allowance_bytes / 2));
  }
  const std::size_t budget =
      options.budgets.ram_bytes.value_or(host_memory().available_bytes / ranks_on_machine() / 2);
  return round_down(saturating_sub(budget, Staging::most_bytes_within(budget)), kPageBytes);
}

}  // namespace overspill
