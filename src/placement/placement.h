#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "base/types.h"

namespace overspill {

// Moving something this small costs more in overhead than keeping it does in space.
inline constexpr std::size_t kSmallWeightBytes = 64 * kKiB;

// While decoding on the CPU, anything this large is given an extra page, so that it can be read
// straight to where it is used however its file is aligned.
inline constexpr std::size_t kLeastSkewedBytes = 256 * kKiB;

// How much of a weight decoding uses. The first two pass through the window, and the others do not.
enum class Use : std::uint8_t { kEveryToken, kPromptOnly, kLookedUp, kStacked, kPacked };

// What a pool needs to keep. A size of zero means that there is no such thing.
struct Workload {
  struct Parameter {
    std::size_t weight_bytes = 0;
    std::size_t gradient_bytes = 0;
    std::vector<std::size_t> state_bytes{};  // By chunk.
    Use use = Use::kEveryToken;
    bool is_fetched_alone = false;    // By the operator that uses it, and not with its block.
    bool can_split = false;           // A split pass can multiply by it in RAM.
    bool can_stay_in_source = false;  // On disk, its weight takes no scratch.
    bool is_state = false;            // Its weight is the state of the caller's optimizer.
    bool decodes = false;             // Its model does, and it is not being trained.
    bool is_paused = false;           // Its training is: its gradient and state wait on disk.
    std::size_t model = 0;
    // Where the caller has the weight now, if it is about to hand it over and free it.
    std::optional<Tier> handed_over_from{};
    std::size_t chunk_gradient_bytes = 0;  // The most that goes with one chunk of state.
    bool accumulates = false;              // Its gradient has been added to within a step.
    std::size_t position = 0;              // Of its model's turn.
    bool is_late = false;  // It joined after its model, as an adapter does, so no file holds it.
  };

  // Adds another model's parameters, blocks and records after these.
  void append(Workload other);
  [[nodiscard]] std::size_t reserved_on(Tier tier) const {
    return tier == compute_tier ? reserved_bytes : 0;
  }

  std::vector<Parameter> parameters;             // Roughly in the order of the forward pass.
  std::vector<std::vector<ParameterId>> blocks;  // Weights that are resident together.
  Tier compute_tier = Tier::kRam;
  std::size_t reserved_bytes = 0;  // What the caller itself fills of that tier's budget.

  // Activations that are offloaded, in equal pieces.
  std::size_t activation_pieces = 0;
  std::size_t piece_bytes = 0;
  std::size_t largest_activation_bytes = 0;

  bool decodes = false;          // Any of its models does.
  bool attends_on_host = false;  // To a KV cache in RAM, in the middle of each block.
  std::size_t record_bytes = 0;  // Of a slot for any one.
  std::size_t records = 0;
  std::size_t records_in_use = 0;                  // By one token in one layer.
  std::vector<std::vector<ParameterId>> stacks{};  // Of each layer of experts.
};

struct Placement {
  struct Parameter {
    Tier weight = Tier::kDisk;
    Tier gradient = Tier::kDisk;
    std::vector<Tier> state;
  };
  std::vector<Parameter> parameters;
  std::vector<Tier> activation_pieces;
  std::size_t window_bytes = 0;  // On the compute tier, for what lives elsewhere.
  // For records: on the compute tier, and in RAM behind a GPU.
  std::size_t near_cache_bytes = 0;
  std::size_t far_cache_bytes = 0;
  // Of each buffer on the GPU through which its update reads gradients that live in RAM.
  std::size_t relay_buffer_bytes = 0;

  static constexpr std::size_t kRelayBuffers = 16;
  [[nodiscard]] std::size_t relay_bytes() const;
};

// The numbers below `count`, in an order of which any start is spread evenly over all of them.
std::vector<std::size_t> spread_order(std::size_t count);

// The most that passes through the window at one time, counting weights that are used at least as
// much as `least_use`.
std::size_t largest_transit_bytes(const Workload& workload, const Placement& placement,
                                  Use least_use);

// The least memory on the compute tier with which the workload runs.
std::size_t least_compute_bytes(const Workload& workload);

// The window that training takes where there is room, if everything passes through it.
std::size_t ample_window_bytes(const Workload& workload);

// Gives everything a home. What is trained comes first, then small models that decode, such as a
// draft, and then the other models that do.
// The compute tier must be offered at least least_compute_bytes.
Placement place(const Workload& workload, std::size_t gpu_bytes, std::size_t ram_bytes);

}  // namespace overspill
