#pragma once

#include <span>

#include "base/workers.h"
#include "kernels/cpu_kernels.h"
#include "kernels/neurons.h"

namespace overspill {

using element::NeuronArgs;

// On all cores. Its sums have one order, whatever the threads and the instruction set.
void apply_neurons(const CpuKernels& kernels, Workers& threads, DType dtype,
                   const NeuronArgs& args);
// On this thread, and with the bits of a GPU. It adds to `totals`, and changes no score.
void add_neurons_exactly(const CpuKernels& kernels, DType dtype, const NeuronArgs& args,
                         std::span<const element::Neuron> neurons, double* totals);

}  // namespace overspill
