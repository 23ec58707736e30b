#include "records/neurons.h"

namespace overspill {

element::NeuronArgs args_for(const PackedNeurons& pack, std::size_t neurons,
                             const NeuronPass& pass) {
  element::NeuronArgs args{};
  args.inputs = pass.inputs;
  args.scores = pass.scores;
  args.first_bias = pass.first_bias;
  args.up_bias = pass.up_bias;
  args.outputs = pass.outputs;
  args.tokens = static_cast<element::U32>(pass.tokens);
  args.width = static_cast<element::U32>(pack.width);
  args.layer_neurons = static_cast<element::U32>(neurons);
  args.predicted = pack.predicted;
  args.gated = pack.gated;
  return args;
}

std::size_t count_operands(const PackedNeurons& pack, std::size_t neurons, std::size_t tokens) {
  return tokens * (pack.width + neurons) + (pack.predicted ? neurons : 0) +
         (pack.gated ? neurons : 0);
}

NeuronPass pass_over(float* operands, const PackedNeurons& pack, std::size_t neurons,
                     std::size_t tokens, void* outputs) {
  float* scores = operands + tokens * pack.width;
  const float* first_bias = scores + tokens * neurons;
  const float* up_bias = first_bias + (pack.predicted ? neurons : 0);
  return {tokens,
          operands,
          scores,
          pack.predicted ? first_bias : nullptr,
          pack.gated ? up_bias : nullptr,
          outputs};
}

}  // namespace overspill
