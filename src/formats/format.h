#pragma once

// A quantized format says how a group of consecutive values in a row is stored, once for every
// processor and for both decoding and products. Its `unpack(group, run)` gives one of the group's
// runs of 32 values. `group` reads the stored bytes of one row, or of a row in each lane:
// kernels/gpu_lanes.h says what such lanes can do.

#include "formats/floats.h"

namespace overspill::element {

inline constexpr U32 kRunValues = 32;

// A value is `scale * (code - kZero) - minimum`. Each half has 16 codes, of a byte each.
template <typename Lanes>
struct Run {
  Array<typename Lanes::Piece, 2> codes;
  Array<typename Lanes::Floats, 2> scales;
  Array<typename Lanes::Floats, 2> minimums{};
};

// What most formats leave as it is. Each also has kName, kValues, kBytes and kLargestCode.
struct Quantized {
  static constexpr Family kFamily = Family::kRuns;
  static constexpr U32 kScaleBytes = 0;  // Of a group, if its scale is kept apart.
  static constexpr U32 kZero = 0;
  static constexpr U32 kNegativeZero = 0;  // The code for it, unless this is 0.
  static constexpr bool kHasMinimum = false;
  static constexpr bool kHasTwoScales = false;  // If not, only the first scale and minimum are set.
  static constexpr bool kIsPaired = false;      // Whether the halves are the even and odd values.
};

}  // namespace overspill::element
