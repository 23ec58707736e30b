#pragma once

#include <cstddef>
#include <vector>

#include "overspill/types.h"

namespace overspill {

// What a job needs to keep. A size of zero means that there is no such thing.
struct Workload {
  struct Parameter {
    std::size_t weight_bytes = 0;
    std::size_t gradient_bytes = 0;
    std::vector<std::size_t> state_bytes{};  // By chunk.
  };
  std::vector<Parameter> parameters;             // Roughly in the order of the forward pass.
  std::vector<std::vector<ParameterId>> blocks;  // Weights that are resident together.
  Tier compute_tier = Tier::kRam;

  // Activations that are offloaded, in equal pieces.
  std::size_t activation_pieces = 0;
  std::size_t piece_bytes = 0;
  std::size_t largest_activation_bytes = 0;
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
};

// The least memory on the compute tier with which the workload runs.
std::size_t least_compute_bytes(const Workload& workload);

// Gives everything a home. The compute tier must be offered at least least_compute_bytes.
Placement place(const Workload& workload, std::size_t gpu_bytes, std::size_t ram_bytes);

}  // namespace overspill
