#pragma once

// What the kernels of a sparse feed-forward layer take. NVRTC compiles it too.

#include "kernels/element.h"

namespace overspill::element {

// Small enough to be a GPU kernel's argument.
inline constexpr U32 kMostNeurons = 256;

struct Neuron {
  const void* record;
  U64 index;
};

// Some neurons of a layer, and the tokens that pass through them.
struct NeuronArgs {
  const float* inputs;
  float* scores;  // Without a GPU, each becomes the factor of its neuron's last vector.
  const float* first_bias;
  const float* up_bias;
  void* outputs;  // Added to. With a GPU they are doubles, whose terms are `exact_term`s.
  U32 tokens;
  U32 width;
  U32 layer_neurons;
  bool predicted;  // Whether records start with the first vector.
  bool gated;
  U32 count;
  U32 neurons[kMostNeurons];          // NOLINT(modernize-avoid-c-arrays)
  const void* records[kMostNeurons];  // NOLINT(modernize-avoid-c-arrays)
  // If set, a GPU takes these in place of the three above.
  const Neuron* listed;
  const U32* listed_count;
};

// A multiple of 2^-32. Sums of those are exact below 2^21, so that they do not depend on their
// order, or on which processor has which neuron.
OVERSPILL_ELEMENT double exact_term(float factor, float weight) {
  constexpr double kShift = 1572864;  // 1.5 * 2^20, whose last bit has that worth.
  return static_cast<double>(factor * weight) + kShift - kShift;
}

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
