#pragma once

// What the kernels of a sparse feed-forward layer take. NVRTC compiles it too.

#include "kernels/element.h"

namespace overspill::element {

// Small enough to be a GPU kernel's argument.
inline constexpr U32 kMostNeurons = 256;

// Some neurons of a layer, and the tokens that pass through them.
struct NeuronArgs {
  const float* inputs;
  float* scores;  // Each becomes the factor of its neuron's last vector.
  const float* first_bias;
  const float* up_bias;
  float* outputs;
  U32 tokens;
  U32 width;
  U32 layer_neurons;
  bool predicted;  // Whether records start with the first vector.
  bool gated;
  U32 count;
  U32 neurons[kMostNeurons];          // NOLINT(modernize-avoid-c-arrays)
  const void* records[kMostNeurons];  // NOLINT(modernize-avoid-c-arrays)
};

// `dot(i)` is the product of the token's input with the record's vector i. As in PyTorch, a NaN
// passes through the ReLU.
template <typename Dot>
OVERSPILL_ELEMENT float factor_of(const NeuronArgs& args, U32 neuron, float score, const Dot& dot) {
  if (score <= 0) return 0;
  if (args.predicted) score = dot(0) + (args.first_bias != nullptr ? args.first_bias[neuron] : 0);
  if (score <= 0) return 0;
  if (!args.gated) return score;
  return score *
         (dot(args.predicted ? 1 : 0) + (args.up_bias != nullptr ? args.up_bias[neuron] : 0));
}

OVERSPILL_ELEMENT U32 last_vector(const NeuronArgs& args) {
  return (args.predicted ? 1 : 0) + (args.gated ? 1 : 0);
}

}  // namespace overspill::element
