#pragma once

#include "formats/scaled.h"

namespace overspill::element {

// Quantiles of a normal distribution.
OVERSPILL_TABLE Array<float, 16> kNf4Levels{
    {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
     -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
     0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
     0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F}};

// bitsandbytes' 4 bits. The first plane has an fp32 scale for each block.
//
// With double quantization it has a byte instead, which picks one of the third plane's 256 floats.
// That is multiplied by the second plane's float for each 256 blocks, and the last plane's one
// float is added.
struct Nf4 : Scaled {
  static constexpr const char* kName = "NF4";
  static constexpr bool kIsFlat = true;
  static constexpr U32 kEarlierNibble = 4;
  static constexpr U8 kNestedShift = 8;

  static OVERSPILL_ELEMENT float level(U32 code) { return kNf4Levels[code]; }

  static OVERSPILL_ELEMENT PlaneLayout layout(U64 rows, U64 columns, Scaling scaling) {
    const U64 blocks = Scaling::blocks(rows * columns, scaling.column_shift);
    const U64 span = U64{1} << (scaling.column_shift + (scaling.is_extended ? kNestedShift : 0));
    U64 cut_rows = 1;
    while (cut_rows * columns % span != 0) cut_rows *= 2;
    if (!scaling.is_extended) return {{4 * blocks}, cut_rows};
    return {{blocks, 4 * Scaling::blocks(blocks, kNestedShift), 1024, 4}, cut_rows};
  }

  static OVERSPILL_ELEMENT Factor factor(const auto& planes, U32 row, U32 column) {
    const auto number = [&](U32 plane, U32 index) {
      return planes.number(plane, FloatType::kFloat32, index);
    };
    const U32 block = (U64{row} * planes.columns + column) >> planes.scaling.column_shift;
    if (!planes.scaling.is_extended) return {number(0, block)};
    return {number(2, planes.byte(0, block)) * number(1, block >> kNestedShift) + number(3, 0)};
  }
};

}  // namespace overspill::element
