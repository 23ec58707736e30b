#pragma once

#include <cstddef>
#include <memory>

#include "base/types.h"
#include "kernels/loss.h"

namespace overspill {

using element::SoftmaxArgs;

// Cross-entropy on a GPU, in fp32 but with no fp32 copy of the logits. Each call queues one kernel
// on `stream`. Thread-safe. Throws Error.
class LossKernels {
 public:
  virtual ~LossKernels() = default;

  // Fills `args.normalizers`.
  virtual void normalize(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) = 0;
  // Fills `args.gradient`.
  virtual void differentiate(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) = 0;
};

// Null if the library was built without GPU support.
std::unique_ptr<LossKernels> open_cuda_loss_kernels(int ordinal);

}  // namespace overspill
