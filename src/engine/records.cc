#include "engine/records.h"

#include <algorithm>
#include <utility>

#include "memory/footprint.h"
#include "overspill/error.h"
#include "records/techniques.h"

namespace overspill {
namespace {

// Enough to keep the disk busy, and too few to hold anything until the next token.
constexpr std::size_t kWindowlessSlots = 256;

}  // namespace

Allocation Records::allocate_up_to(Tier tier, std::size_t bytes) {
  const Allocator::Usage usage = allocator_.usage(tier);
  bytes =
      std::min(bytes, largest_within(tier, saturating_sub(usage.limit_bytes, usage.used_bytes)));
  return bytes > 0 ? allocator_.allocate(tier, bytes, true, "the cache of records") : Allocation();
}

void Records::make_cache(const Placement& placement, std::span<const std::size_t> table_sizes,
                         std::size_t slot_bytes) {
  if (placement.near_cache_bytes == 0) return;
  const std::size_t most_bytes =
      sparse_goes_without("window") ? kWindowlessSlots * slot_bytes : SIZE_MAX;
  Allocation near =
      allocate_up_to(processors_.compute_tier(), std::min(placement.near_cache_bytes, most_bytes));
  if (near.bytes() < slot_bytes) {
    throw BudgetError(
        "weights that are still in use leave no room for experts or neurons. Drop any views of "
        "weights that you keep.");
  }
  cache_ = std::make_unique<RecordCache>(processors_, table_sizes, slot_bytes, std::move(near),
                                         allocate_up_to(Tier::kRam, placement.far_cache_bytes));
}

void Records::forget() {
  if (cache_) cache_->clear();
}

void Records::await_transfers(Permit& permit, const Member& member) {
  if (member.decodes && cache_) permit.wait([this] { cache_->await_transfers(); });
}

void Records::forget_if_outdated(Permit& permit) {
  if (std::exchange(is_outdated_, false)) permit.wait([this] { forget(); });
}

RecordCache& Records::cache() {
  if (!cache_) throw Error("the weights were moved while their records were being read");
  return *cache_;
}

bool Records::serves(const Member& member, const RecordTable& table) const {
  const auto is_fit = [&](ParameterId id) {
    const Parameter& each = member.parameters[id];
    if (!each.has_weight() || each.awaits_weight || each.is_torn) return false;
    return table.pack ? store_.matches_source(each.weight) : store_.streamed(each.weight);
  };
  return cache_ && member.decodes && std::ranges::all_of(table.weights, is_fit) &&
         std::ranges::all_of(table.assumed, is_fit);
}

std::shared_ptr<StackReader> Records::read_stacks(const Member& member, const RecordTable& table,
                                                  Tier tier) const {
  const auto& parameters = member.parameters;
  std::vector<std::size_t> part_bytes;
  part_bytes.reserve(table.weights.size());
  for (const ParameterId id : table.weights)
    part_bytes.push_back(parameters[id].bytes() / table.records);
  const SlotLayout layout(part_bytes, processors_.compute_tier());
  std::vector<StackReader::Stack> stacks;
  stacks.reserve(part_bytes.size());
  for (std::size_t i = 0; i < part_bytes.size(); ++i) {
    stacks.push_back({store_.place_of_home(parameters[table.weights[i]].weight), part_bytes[i],
                      layout.offsets[i]});
  }
  const Place::Kind in_ram = layout.is_skewed ? Place::Kind::kSkewed : Place::Kind::kForeign;
  return std::make_shared<StackReader>(processors_, mover_,
                                       tier == Tier::kGpu ? Place::Kind::kGpu : in_ram, table.name,
                                       std::move(stacks));
}

}  // namespace overspill
