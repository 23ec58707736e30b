#pragma once

#include "placement/placement.h"
#include "predict/cost.h"

namespace overspill::cost {

// Plays steps through the window, the link, the disk and the update, and times a settled one.
// Activations are offloaded if the workload has pieces for them.
Timing time_step(const Job& job, const Trace& trace, const Workload& workload,
                 const Placement& placement, const Rates& rates, double scale);

}  // namespace overspill::cost
