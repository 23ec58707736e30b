#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/row_products.h"
#include "split/crew.h"

namespace overspill {

// The host's part of one split product after another. It is used by one thread at a time.
class HostPart {
 public:
  HostPart(const CpuKernels& kernels, Crew& crew) : vectors_(kernels), crew_(crew) {}

  // Values lie end to end, and pair `p` has input `p / pairs_per_input`. `form` and both arrays
  // must last until the next call.
  void begin(const MatrixForm& form, DType dtype, std::size_t pairs, std::size_t pairs_per_input,
             const void* inputs, void* outputs);
  // Adds the stored rows from `first_row` on, for these pairs. Each core takes the same stretch of
  // each matrix in turn, so what it has fetched is its own whichever matrices come.
  void add(const std::byte* matrix, std::size_t first_row, std::span<const std::size_t> pairs);
  // Computes what has been added, and returns how many bytes of weights that read. This thread
  // calls `meanwhile`, which must not throw, every few microseconds.
  std::size_t compute(const std::function<void()>& meanwhile = {});
  // Instead has each core fetch into its cache the first rows that it would compute, for as long as
  // `is_idle`. It reads nothing, so the matrices may be gone. Calls with no `compute` between them
  // share the cache's room.
  void fetch_while(const std::function<bool()>& is_idle);

 private:
  struct Matrix {
    const std::byte* data = nullptr;
    std::size_t first_row = 0;
    std::size_t first_use = 0;
    std::size_t uses = 0;
    std::size_t first_task = 0;  // Among each thread's.
    std::size_t tasks = 0;
  };

  // The first task to need an input prepares it, while the others' rows are on their way.
  enum class Input : std::uint8_t { kRaw, kTaken, kPrepared };

  struct Rows {
    const Matrix& matrix;
    std::size_t first;
    std::size_t stop;
  };

  [[nodiscard]] Rows rows_of(std::size_t task) const;
  [[nodiscard]] std::size_t added_bytes() const;
  void prepare_if_raw(const VectorUse& use);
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
  std::size_t tasks_ = 0;          // Of each thread.
  std::size_t fetched_bytes_ = 0;  // That each was to fetch, whether or not it had the room.
  PreparedVectors vectors_;
  Crew& crew_;
};

}  // namespace overspill
