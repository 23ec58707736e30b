#pragma once

#include <cstddef>

#include "overspill/decoding.h"
#include "plan/placement.h"

namespace overspill {

// In its slot, each part of a record starts at a multiple of this.
inline constexpr std::size_t kRecordAlignment = 256;

// Makes `workload` one of decoding. Throws Error if `decoding` does not describe its weights.
void describe_decoding(const Decoding& decoding, Workload& workload);

// Homes for passes that need no gradients. Their transfers cannot be hidden, so every byte of the
// budgets goes to what saves the most of them: weights that each token uses, then a cache of
// records, then the rest. The window is only as large as keeps the disk or the link busy.
Placement place_for_decoding(const Workload& workload, std::size_t gpu_bytes,
                             std::size_t ram_bytes);

}  // namespace overspill
