#include "placement/tiling.h"

#include <algorithm>

#include "base/bytes.h"
#include "memory/footprint.h"
#include "placement/decoding_placement.h"

namespace overspill {
namespace {

constexpr std::size_t kLeastTileBytes = kMiB;
constexpr std::size_t kTilesInRoom = 4;
constexpr std::size_t kBlocksInRoom = 6;
constexpr std::size_t kMostBlockBytes = kGiB;

std::size_t bytes_in_window(const PartBytes& layer) {
  std::size_t total = 0;
  for (const std::size_t bytes : layer) total += padded(bytes);
  return total;
}

std::size_t largest_slot_bytes(const std::vector<PartBytes>& experts, Tier compute_tier) {
  std::size_t largest = 0;
  for (const PartBytes& parts : experts) {
    largest = std::max(largest, SlotLayout(parts, compute_tier).bytes);
  }
  return largest;
}

// A tiled layer's other weights are fetched one at a time.
std::size_t bytes_in_tiles(const PartBytes& layer) {
  std::size_t largest = kLeastTileBytes;
  for (std::size_t i = 1; i < layer.size(); ++i) largest = std::max(largest, padded(layer[i]));
  return std::min(largest, bytes_in_window(layer));
}

}  // namespace

std::size_t most_block_bytes(std::size_t room) {
  return std::min(room / kBlocksInRoom, kMostBlockBytes);
}

Tiler::Tiler(Tier compute_tier, std::size_t room, const std::vector<PartBytes>& experts)
    : tile_bytes_(std::max(room / kTilesInRoom, kLeastTileBytes)) {
  const std::size_t slot = footprint(compute_tier, largest_slot_bytes(experts, compute_tier));
  layer_room_ = largest_within(compute_tier, saturating_sub(room, slot));
}

bool Tiler::is_oversized(const PartBytes& layer) const {
  return bytes_in_window(layer) > layer_room_;
}

std::size_t Tiler::rows_per_tile(std::size_t row_bytes) const {
  return tile_bytes_ / std::clamp<std::size_t>(row_bytes, 1, tile_bytes_);
}

Workload least_workload(const Outline& outline, Tier compute_tier, bool tiled) {
  std::size_t largest = 0;
  for (const auto& [weights, can_be_tiled] : outline.layers) {
    largest = std::max(largest,
                       tiled && can_be_tiled ? bytes_in_tiles(weights) : bytes_in_window(weights));
  }
  Workload workload{{{largest}}, {}, compute_tier};
  workload.record_bytes = largest_slot_bytes(outline.experts, compute_tier);
  return workload;
}

}  // namespace overspill
