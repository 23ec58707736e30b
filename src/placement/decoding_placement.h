#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "placement/placement.h"
#include "records/tables.h"

namespace overspill {

// Where the parts of a table's records lie in a slot.
struct SlotLayout {
  // `part_bytes` has the size of each.
  SlotLayout(std::span<const std::size_t> part_bytes, Tier compute_tier);

  bool is_skewed;  // Each part then has whole pages, and may start anywhere in the first.
  std::vector<std::size_t> offsets;
  std::size_t bytes = 0;
};

// Makes one model's `workload` one of decoding. Throws Error if `decoding` does not describe its
// weights.
void describe_decoding(const Decoding& decoding, Workload& workload);

// Homes for passes that need no gradients. Their transfers cannot be hidden, so every byte of the
// budgets goes to what saves the most of them: weights that each token uses, then a cache of
// records, then the rest. The window is only as large as keeps the disk or the link busy.
//
// `others` has the homes of what does not decode, and the least window for that. The two sizes are
// what those homes leave; the second is used only behind a GPU.
Placement place_for_decoding(const Workload& workload, Placement others, std::size_t compute_bytes,
                             std::size_t ram_bytes);

// Whether the window has the room to start large slots wherever their files make that fastest.
// Results can depend on alignment, so it is never done where anything is trained.
bool skews_slots(const Workload& workload, const Placement& placement);

}  // namespace overspill
