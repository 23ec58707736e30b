// Each encoding's kernels. Compiled once for each instruction set, as cpu_target.cc is.

#include "kernels/cpu_kernels.h"
#include "kernels/cpu_lanes.h"
#include "kernels/rows.h"

namespace overspill::OVERSPILL_TARGET {
namespace {

using element::for_each_value;
using Floats = CpuLanes::Floats;

template <typename Format>
__attribute__((flatten)) void decode_row(const U8* codes, const U8* scales, U32 columns,
                                         float* to) {
  U64 first = 0;
  for_each_value<Format>(CpuLanes(), codes, scales, columns, [&](Floats values) {
    if (!Format::kIsRagged || first + kWidth <= columns) {
      __builtin_memcpy(to + first, &values, sizeof(values));
    } else if (first < columns) {
      const Floats last = values;
      __builtin_memcpy(to + first, &last, (columns - first) * sizeof(float));
    }
    first += kWidth;
  });
}

template <U32 kCount>
OVERSPILL_ELEMENT float folded(const void* sums) {
  const auto* values = static_cast<const float*>(sums);
  if constexpr (kCount == 2) {
    return load<float>(values) + load<float>(values + 1);
  } else {
    using Half = Vector<float, kCount / 2>;
    Half low;
    Half high;
    __builtin_memcpy(&low, values, sizeof(low));
    __builtin_memcpy(&high, values + kCount / 2, sizeof(high));
    low += high;
    return folded<kCount / 2>(&low);
  }
}

template <typename Format>
__attribute__((flatten)) float multiply_row(const U8* codes, const U8* scales, U32 columns,
                                            const float* inputs) {
  element::Sums<CpuLanes> sums;
  for_each_value<Format>(CpuLanes(), codes, scales, columns, [&](Floats values) {
    sums.add_product(values, load<Floats>(inputs));
    inputs += kWidth;
  });
  const Floats total = sums.folded();
  return folded<kWidth>(&total);
}

}  // namespace

#define OVERSPILL_ROW_KERNELS(Format) {decode_row<element::Format>, multiply_row<element::Format>},
// NOLINTNEXTLINE(modernize-avoid-c-arrays): see cpu_target.cc.
extern const RowKernels kRowKernels[] = {OVERSPILL_FORMATS(OVERSPILL_ROW_KERNELS)};

}  // namespace overspill::OVERSPILL_TARGET
