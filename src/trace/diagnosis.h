#pragma once

#include "overspill/report.h"

namespace overspill {

// Fills in the bottleneck and the advice from the rest of the report.
void diagnose(Report& report);

}  // namespace overspill
