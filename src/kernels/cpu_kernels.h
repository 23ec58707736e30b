#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/types.h"
#include "kernels/element.h"

namespace overspill {

using element::AccumulateArgs;
using element::AdamWArgs;

// One encoding's kernels, for one row.
struct RowKernels {
  using U8 = element::U8;
  void (*decode)(const U8* codes, const U8* scales, element::U32 columns, float* to);
  // `inputs` must be filled up with zeros to a multiple of element::kSums.
  float (*multiply)(const U8* codes, const U8* scales, element::U32 columns, const float* inputs);
};

// One instruction set's kernels. Each runs on the calling thread, over elements [begin, end).
struct CpuKernels {
  const char* name;
  void (*adamw)(DType dtype, const AdamWArgs& args, std::size_t begin, std::size_t end);
  // Returns the sum of the squares of the new totals, added in the same order on every target.
  double (*accumulate)(DType dtype, const AccumulateArgs& args, std::size_t begin, std::size_t end);
  // `from` may have any alignment.
  void (*convert)(DType to_dtype, void* to, DType from_dtype, const void* from,
                  std::size_t elements);
  // These two also bring as many weights from `upcoming` into the processor's cache, whose own
  // prefetcher stops at each page. That address need not be valid. A dot product is summed in the
  // same order on every target.
  float (*dot)(DType dtype, const void* weights, const float* inputs, std::size_t elements,
               const void* upcoming);
  void (*add_scaled)(DType dtype, const void* weights, float factor, float* totals,
                     std::size_t elements, const void* upcoming);
  const RowKernels* rows;  // By the encoding's index.
};

// The targets that this processor can run, fastest first.
std::vector<const CpuKernels*> supported_cpu_kernels();

// The fastest target, or the one that OVERSPILL_SIMD names. Throws if that one cannot run.
const CpuKernels& select_cpu_kernels();

}  // namespace overspill
