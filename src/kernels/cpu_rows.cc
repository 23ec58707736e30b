// Each encoding's kernels. Compiled once for each instruction set, as cpu_target.cc is.

#include "kernels/cpu_kernels.h"
#include "kernels/cpu_lanes.h"
#include "kernels/rows.h"

namespace overspill::OVERSPILL_TARGET {
namespace {

using element::for_each_value;
using element::kSums;
using Floats = CpuLanes::Floats;

template <typename Format>
__attribute__((flatten)) void decode_row(const U8* codes, const U8* scales, U32 columns,
                                         float* to) {
  const auto store = [=](U32 first, U32 at, Floats values) {
    if (!Format::kIsRagged || first + at + kWidth <= columns) {
      __builtin_memcpy(to + first + at, &values, sizeof(values));
    } else {
      for (U32 i = first + at; i < columns; ++i) to[i] = values[i - first - at];
    }
  };
  for_each_value<Format>(CpuLanes(), codes, scales, columns, store);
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
  Floats sums[kSums / kWidth] = {};  // NOLINT(modernize-avoid-c-arrays): see cpu_target.cc.
  const auto add = [&](U32 first, U32 at, Floats values) {
    sums[at % kSums / kWidth] += values * load<Floats>(inputs + first + at);
  };
  for_each_value<Format>(CpuLanes(), codes, scales, columns, add);
  OVERSPILL_UNROLL
  for (U32 half = kSums / kWidth / 2; half > 0; half /= 2) {
    OVERSPILL_UNROLL
    for (U32 i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  const Floats last = sums[0];
  return folded<kWidth>(&last);
}

}  // namespace

#define OVERSPILL_ROW_KERNELS(Format) {decode_row<element::Format>, multiply_row<element::Format>},
// NOLINTNEXTLINE(modernize-avoid-c-arrays): see cpu_target.cc.
extern const RowKernels kRowKernels[] = {OVERSPILL_FORMATS(OVERSPILL_ROW_KERNELS)};

}  // namespace overspill::OVERSPILL_TARGET
