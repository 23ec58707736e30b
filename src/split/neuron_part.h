#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/neuron_products.h"
#include "split/crew.h"

namespace overspill {

// The host's part of one sparse layer after another. It is used by one thread at a time.
class NeuronPart {
 public:
  NeuronPart(const CpuKernels& kernels, Crew& crew)
      : kernels_(kernels), crew_(crew), totals_(crew.size()) {}

  // Forgets what was added before. What `args` points to must last until `finish`.
  void begin(DType dtype, const NeuronArgs& args);
  void add(std::span<const element::Neuron> neurons);
  // Overwrites the outputs, which are doubles.
  void finish();

 private:
  const CpuKernels& kernels_;
  Crew& crew_;
  DType dtype_ = DType::kFloat32;
  NeuronArgs args_{};
  std::vector<std::vector<double>> totals_;  // By task. Those that have had no neuron are empty.
};

}  // namespace overspill
