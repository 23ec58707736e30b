#pragma once

#include "base/workers.h"
#include "kernels/cpu_kernels.h"
#include "kernels/neurons.h"

namespace overspill {

using element::NeuronArgs;

// On all cores. Its sums have one order, whatever the threads and the instruction set.
void apply_neurons(const CpuKernels& kernels, Workers& threads, DType dtype,
                   const NeuronArgs& args);

}  // namespace overspill
