#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/types.h"
#include "placement/turn.h"
#include "records/tables.h"

namespace overspill {

struct PoolOptions {
  Budgets budgets{};
  std::optional<int> gpu{};  // A CUDA device. Without one, the caller computes in RAM.
  // The most that an automatic GPU budget may take a share of.
  std::size_t gpu_allowance_bytes = SIZE_MAX;
  // The most that an automatic RAM budget may be, unless the models need more at a time.
  std::size_t ram_allowance_bytes = SIZE_MAX;
};

enum class Offloading : std::uint8_t { kNever, kWhenShort, kAlways };

// Sets of weights that are fetched together.
using Blocks = std::vector<std::vector<ParameterId>>;

struct ModelOptions {
  Blocks blocks{};
  // Where the weights that will be passed to `write` are now, if the caller frees them afterwards.
  std::optional<Tier> handed_over_from{};
  Offloading activations = Offloading::kWhenShort;
  std::optional<Decoding> decoding{};
  // The part of the compute tier's budget that the caller fills, with weights from other ranks.
  std::size_t reserved_bytes = 0;
  // Its weights are the state of an optimizer that the caller runs, and are placed as state is.
  bool holds_state = false;
  // Where it starts, if it takes turns with other models. Without one it always leads.
  std::optional<Turn> turn{};
};

}  // namespace overspill
