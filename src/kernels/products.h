#pragma once

// Products with weights that are used where they lie in RAM, on all cores. Their sums have one
// order, whatever the threads and the instruction set.

#include <cstddef>
#include <span>

#include "base/workers.h"
#include "kernels/cpu_kernels.h"
#include "kernels/neurons.h"

namespace overspill {

using element::NeuronArgs;

// Multiplies each of a few vectors by a matrix of its own. Inputs and outputs lie end to end.
struct MatrixProducts {
  DType dtype = DType::kFloat32;
  std::span<const void* const> matrices;
  std::size_t rows = 0;
  std::size_t columns = 0;
  const void* inputs = nullptr;
  void* outputs = nullptr;
  DType vector_dtype = dtype;  // Of the inputs and outputs.
};

void multiply(const CpuKernels& kernels, Workers& threads, const MatrixProducts& products);

void apply_neurons(const CpuKernels& kernels, Workers& threads, DType dtype,
                   const NeuronArgs& args);

}  // namespace overspill
