#pragma once

// Dividing work on encoded matrices into launches of the GPU's kernels.

#include <cstddef>
#include <vector>

#include "kernels/encoded.h"
#include "kernels/gpu_row_threads.h"

namespace overspill {

template <typename Args>
struct Launch {
  std::size_t encoding;  // Its index.
  Args args;
  std::size_t threads;
};
using DecodeLaunch = Launch<element::DecodeArgs>;
using ProductLaunch = Launch<element::ProductArgs>;

// Bands of one encoding and size share a launch.
std::vector<DecodeLaunch> launches_for(const RowsToDecode& rows);
// Neighbouring bands of one encoding share a launch, unless it keeps its scales apart.
std::vector<ProductLaunch> launches_for(const PairProducts& products);
std::vector<ProductLaunch> launches_for(const DenseProducts& products);
std::vector<ProductLaunch> launches_for(const MatrixProducts& products);

}  // namespace overspill
