#pragma once

// Work on matrices in the form in which they are stored. On the CPU it uses all cores. Sums have
// one order, whatever the threads.

#include <cstddef>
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

// Rows `first` up to `stop` of a stack of matrices, in which both must start a weave's grid.
struct RowsToDecode {
  const MatrixForm& form;
  const void* stack = nullptr;
  std::size_t first = 0;
  std::size_t stop = 0;
  void* outputs = nullptr;
  DType dtype = DType::kFloat32;
};

// Some stored rows of one band. Their places count from `outputs`.
struct BandRows {
  const Encoding& encoding;
  element::BandArgs args;
  void* outputs;
};

// The same for a run of vectors that have one matrix. `outputs` is the first vector's.
struct ProductRows : BandRows {
  std::size_t first_vector;
  std::size_t vectors;
};

// The work as the kernels take it. The first throws Error for rows that split a grid.
std::vector<BandRows> bands_of(const RowsToDecode& rows);
std::vector<ProductRows> bands_of(const MatrixProducts& products);

void decode(const CpuKernels& kernels, Workers& threads, const RowsToDecode& rows);
void multiply(const CpuKernels& kernels, Workers& threads, const MatrixProducts& products);

}  // namespace overspill
