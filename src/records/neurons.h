#pragma once

#include <cstddef>

#include "kernels/neurons.h"
#include "records/tables.h"

namespace overspill {

// For a layer of so many neurons, with none of them listed yet.
element::NeuronArgs args_for(const PackedNeurons& pack, std::size_t neurons,
                             const NeuronPass& pass);

// A split pass has the inputs, the scores and the biases end to end. The first bias is there if the
// pack is predicted, and the other if it is gated.
std::size_t count_operands(const PackedNeurons& pack, std::size_t neurons, std::size_t tokens);
NeuronPass pass_over(float* operands, const PackedNeurons& pack, std::size_t neurons,
                     std::size_t tokens, void* outputs);

}  // namespace overspill
