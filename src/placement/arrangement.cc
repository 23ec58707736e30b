#include "placement/arrangement.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "io/page_ledger.h"

namespace overspill {
namespace {

TierBytes bytes_needed(const Workload& workload, const Placement& placement) {
  TierBytes needed{};
  needed[index_of(workload.compute_tier)] = placement.window_bytes + placement.near_cache_bytes;
  needed[index_of(Tier::kGpu)] += placement.relay_bytes();
  needed[index_of(Tier::kRam)] += placement.far_cache_bytes;
  for (std::size_t i = 0; i < workload.parameters.size(); ++i) {
    const auto& needs = workload.parameters[i];
    const auto& homes = placement.parameters[i];
    if (homes.weight != Tier::kDisk || !needs.can_stay_in_source) {
      needed[index_of(homes.weight)] += padded(needs.weight_bytes);
    }
    needed[index_of(homes.gradient)] += padded(needs.gradient_bytes);
    for (std::size_t chunk = 0; chunk < needs.state_bytes.size(); ++chunk) {
      needed[index_of(homes.state[chunk])] += padded(needs.state_bytes[chunk]);
    }
  }
  for (const Tier tier : placement.activation_pieces)
    needed[index_of(tier)] += workload.piece_bytes;
  return needed;
}

}  // namespace

Arrangement arrange_within(const Workload& workload, std::size_t gpu_bytes, std::size_t ram_bytes,
                           std::size_t staging_bytes) {
  const std::size_t least_ram =
      workload.compute_tier == Tier::kRam ? least_compute_bytes(workload) : 0;
  const std::size_t room = std::max(saturating_sub(ram_bytes, staging_bytes), least_ram);
  Placement placement = place(workload, gpu_bytes, room);
  const std::size_t ledger_bytes = round_down(
      PageLedger::overhead(bytes_needed(workload, placement)[index_of(Tier::kDisk)]), kPageBytes);
  if (ledger_bytes > 0) {
    placement = place(workload, gpu_bytes, std::max(least_ram, saturating_sub(room, ledger_bytes)));
  }
  TierBytes needed = bytes_needed(workload, placement);
  needed[index_of(Tier::kRam)] += staging_bytes;
  return {std::move(placement), room + staging_bytes, needed};
}

}  // namespace overspill
