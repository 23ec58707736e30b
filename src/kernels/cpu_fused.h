#pragma once

#include "base/types.h"
#include "kernels/fused.h"

namespace overspill {

// On the calling thread. Throws Error for a chain or an order that only a GPU has.
void run_fused(DType dtype, const FusedArgs& args);

}  // namespace overspill
