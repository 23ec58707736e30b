#pragma once

#include <span>
#include <variant>

#include "base/types.h"
#include "kernels/attention.h"
#include "kernels/fused.h"
#include "kernels/ports.h"

namespace overspill {

// What the engine does for a replayed layer, apart from its products. Of several chains, none may
// read what another writes.
using LayerWork = std::variant<element::FusedArgs, std::span<const element::FusedArgs>,
                               element::AttentionArgs, element::PortArgs>;

// On the calling thread. Throws Error for a chain or an order that only a GPU has.
void run_on_host(DType dtype, const LayerWork& work);

}  // namespace overspill
