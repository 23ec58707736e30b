#pragma once

// Multiplying some rows of a stored matrix on the calling thread. A result's bits depend only on
// its row and its vector.

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "formats/matrix_form.h"
#include "kernels/cpu_kernels.h"

namespace overspill {

// The kernels take this many rows at a time, so work is best divided at multiples of it.
inline constexpr std::size_t kRowsPerTile = 16;

// One of the prepared vectors, and the start of its whole output, which has their dtype.
struct VectorUse {
  std::size_t index = 0;
  void* outputs = nullptr;
};

// Input vectors, as the kernels for a form read them.
class PreparedVectors {
 public:
  explicit PreparedVectors(const CpuKernels& kernels) : kernels_(&kernels) {}

  // Forgets the vectors, and makes room for `count`. It allocates only to grow.
  void reset(const MatrixForm& form, DType dtype, std::size_t count);
  // Threads may prepare different vectors at once.
  void prepare(std::size_t index, const void* values);
  // Multiplies the stored rows `first` up to `stop` by each vector in `uses`, and writes each
  // result at its row's woven place. It does not allocate, and threads may call it at once.
  // Throws Error if `form` needs other inputs than the one given to `reset`.
  // With `goes_on`, the thread will probably take the next rows next, and so it fetches them ahead.
  void multiply(const MatrixForm& form, const void* matrix, std::size_t first, std::size_t stop,
                std::span<const VectorUse> uses, bool goes_on = false) const;
  // Starts to fetch the first of those rows for this thread, while it waits for the vectors.
  void fetch(const MatrixForm& form, const void* matrix, std::size_t first, std::size_t stop) const;

 private:
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  struct Layout {
    const RowKernels* kernels = nullptr;  // Of a band that reads it, if one does.
    std::size_t first_line = 0;
  };

  const CpuKernels* kernels_;
  DType dtype_ = DType::kFloat32;
  std::size_t columns_ = 0;
  std::size_t vector_lines_ = 0;
  std::array<Layout, kInputLayouts> layouts_;
  std::vector<Line> lines_;
};

}  // namespace overspill
