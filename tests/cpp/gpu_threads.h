#pragma once

// Runs the code of the GPU's row kernels on the host, one thread after another.

#include <vector>

#include "kernels/gpu_rows.h"

namespace overspill {

void decode_as_a_gpu(const std::vector<DecodeLaunch>& launches);
void multiply_as_a_gpu(const std::vector<ProductLaunch>& launches);

}  // namespace overspill
