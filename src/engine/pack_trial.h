#pragma once

#include <span>
#include <string>

#include "engine/tiers.h"

namespace overspill {

// Whether a workload that has not joined yet would decode faster from the pack at `path` than by
// streaming whole weights. It may time some reads, and needs no permit.
bool records_are_faster(Tiers& tiers, const Workload& workload, const TierBytes& budgets,
                        const std::string& path, std::span<const double> window_fractions);

}  // namespace overspill
