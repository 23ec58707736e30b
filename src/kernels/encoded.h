#pragma once

// Work on matrices in the form in which they are stored. On the CPU it uses all cores. Sums have
// one order, whatever the threads.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/workers.h"
#include "formats/matrix_form.h"
#include "kernels/cpu_kernels.h"
#include "kernels/rows.h"

namespace overspill {

// Multiplies each of a few vectors by a matrix of its own. Inputs and outputs lie end to end.
struct MatrixProducts {
  const MatrixForm& form;
  std::span<const void* const> matrices;
  const void* inputs = nullptr;
  void* outputs = nullptr;
  DType dtype = DType::kFloat32;  // Of the inputs and outputs.
};

// For a GPU: pair p multiplies input `p / pairs_per_input` by a matrix, into output p. The kernel
// itself reads the matrix's address. If that is null, it leaves the output as it is.
struct PairProducts {
  const MatrixForm& form;
  const void* const* matrices = nullptr;  // One for each pair, in memory that the GPU can read.
  std::size_t offset_bytes = 0;           // Added to each address.
  std::size_t pairs = 0;
  std::size_t pairs_per_input = 1;
  const void* inputs = nullptr;
  void* outputs = nullptr;
  DType dtype = DType::kFloat32;
  const std::uint32_t* stored_rows = nullptr;  // As in DenseProducts, but one for each pair.
};

// For a GPU: multiplies a few vectors by the leading stored rows of one matrix. The kernel itself
// reads how many those are, and leaves the outputs of the other rows as they are.
struct DenseProducts {
  const MatrixForm& form;
  const void* matrix = nullptr;
  const std::uint32_t* stored_rows = nullptr;  // In memory that the GPU can read. Null for all.
  std::size_t vectors = 0;
  const void* inputs = nullptr;
  void* outputs = nullptr;
  DType dtype = DType::kFloat32;
  const void* const* matrix_at = nullptr;  // If set, the kernel reads `matrix` from there.
};

// Rows `first` up to `stop` of a stack of matrices, in which both must start a weave's grid.
struct RowsToDecode {
  const MatrixForm& form;
  const void* stack = nullptr;
  std::size_t first = 0;
  std::size_t stop = 0;
  void* outputs = nullptr;
  DType dtype = DType::kFloat32;
  std::span<const void* const> matrices{};  // In place of `stack`, if they do not lie end to end.
};

// Some stored rows of one band. Their places count from `outputs`.
struct BandRows {
  const Encoding& encoding;
  element::BandArgs args;
  void* outputs;
};

// All of a band's rows, without their addresses.
element::BandArgs shape_of_band(const MatrixForm& form, const MatrixForm::Band& band);

// Those of a band's rows that are among the stored rows `first` up to `stop`, which may be none.
element::BandArgs rows_of_band(const MatrixForm& form, const MatrixForm::Band& band,
                               const void* matrix, std::size_t first, std::size_t stop);

// The work as the kernels take it. Throws Error for rows that split a grid.
std::vector<BandRows> bands_of(const RowsToDecode& rows);

// The work as runs of vectors that have one matrix.
std::vector<DenseProducts> runs_of(const MatrixProducts& products);

void decode(const CpuKernels& kernels, Workers& threads, const RowsToDecode& rows);
void multiply(const CpuKernels& kernels, Workers& threads, const MatrixProducts& products);

}  // namespace overspill
