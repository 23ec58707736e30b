#pragma once

#include <cstddef>
#include <memory>

#include "base/types.h"
#include "kernels/gate.h"
#include "kernels/loss.h"

namespace overspill {

using element::GateArgs;
using element::SoftmaxArgs;

// Cross-entropy and the experts' gate on a GPU, in fp32 but with no fp32 copy of their operands.
// Each call queues one kernel on `stream`. Thread-safe. Throws Error.
class TrainingKernels {
 public:
  virtual ~TrainingKernels() = default;

  // Fills `args.normalizers`.
  virtual void normalize(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) = 0;
  // Fills `args.gradient`.
  virtual void differentiate(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) = 0;
  virtual void gate(Stream stream, DType dtype, GateArgs args) = 0;
};

// Null if the library was built without GPU support.
std::unique_ptr<TrainingKernels> open_cuda_training_kernels(int ordinal);

}  // namespace overspill
