#pragma once

#include <cstddef>
#include <vector>

#include "base/types.h"
#include "placement/placement.h"

namespace overspill {

using PartBytes = std::vector<std::size_t>;  // Of each part of one expert, or weight of a layer.

// The most that an automatic block may take of `room`, so that several can be on the move at once.
std::size_t most_block_bytes(std::size_t room);

// Decides which matrices are cut into tiles. Tiling changes the order of sums, so only what could
// not run otherwise is tiled.
class Tiler {
 public:
  // `room` on the compute tier must also hold any one of `experts`.
  Tiler(Tier compute_tier, std::size_t room, const std::vector<PartBytes>& experts);

  [[nodiscard]] bool is_oversized(const PartBytes& layer) const;
  [[nodiscard]] std::size_t rows_per_tile(std::size_t row_bytes) const;

 private:
  std::size_t layer_room_;
  std::size_t tile_bytes_;
};

// A model as the smallest pieces that it can run in.
struct Outline {
  struct Layer {
    PartBytes weights;
    bool can_be_tiled = false;  // Its first weight.
  };
  std::vector<Layer> layers;
  std::vector<PartBytes> experts;  // One of each layer that is read an expert at a time.
};

// What must be resident at one time: the largest layer, whole or in tiles, and an expert.
Workload least_workload(const Outline& outline, Tier compute_tier, bool tiled);

}  // namespace overspill
