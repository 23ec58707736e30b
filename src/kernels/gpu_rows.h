#pragma once

// Dividing work on encoded matrices into launches of the GPU's kernels.

#include <cstddef>
#include <vector>

#include "kernels/encoded.h"
#include "kernels/gpu_lanes.h"

namespace overspill {

struct RowLaunch {
  std::size_t encoding;  // Its index.
  element::RowArgs args;
  std::size_t threads;
};

std::vector<RowLaunch> launches_for(const RowsToDecode& rows);
std::vector<RowLaunch> launches_for(const MatrixProducts& products);

}  // namespace overspill
