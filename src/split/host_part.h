#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/row_products.h"
#include "split/crew.h"

namespace overspill {

// The host's part of one split product after another. It is used by one thread at a time.
class HostPart {
 public:
  HostPart(const CpuKernels& kernels, std::size_t threads) : vectors_(kernels), crew_(threads) {}

  // Values lie end to end, and pair `p` has input `p / pairs_per_input`. `form` and both arrays
  // must last until the next call.
  void begin(const MatrixForm& form, DType dtype, std::size_t pairs, std::size_t pairs_per_input,
             const void* inputs, void* outputs);
  // Adds the stored rows from `first_row` on, for these pairs.
  void add(const std::byte* matrix, std::size_t first_row, std::span<const std::size_t> pairs);
  // Computes what has been added, and returns how many bytes of weights that read.
  std::size_t compute();

 private:
  struct Matrix {
    const std::byte* data = nullptr;
    std::size_t first_row = 0;
    std::size_t first_use = 0;
    std::size_t uses = 0;
    std::size_t first_task = 0;
  };

  // The first task to need an input prepares it, while the others' rows are on their way.
  enum class Input : std::uint8_t { kRaw, kTaken, kPrepared };

  void run_task(std::size_t task);

  const MatrixForm* form_ = nullptr;
  DType dtype_ = DType::kFloat32;
  std::size_t pairs_per_input_ = 1;
  const std::byte* inputs_ = nullptr;
  std::byte* outputs_ = nullptr;
  std::size_t rows_per_task_ = 0;

  std::vector<std::atomic<Input>> states_;  // By input. It only grows.
  std::vector<Matrix> matrices_;
  std::vector<VectorUse> uses_;
  std::size_t tasks_ = 0;
  PreparedVectors vectors_;
  Crew crew_;
};

}  // namespace overspill
