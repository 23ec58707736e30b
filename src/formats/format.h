#pragma once

// A format says how a group of consecutive values in a row is stored, once for every processor:
//
//   template <typename Lanes, typename Emit>
//   static void decode(const Lanes& lanes, const U8* codes, const U8* scales, const Emit& emit);
//
// It calls `emit(position, values)` for each `Lanes::kStep` values of the group. Positions that
// are 32 apart must come in rising order, which fixes the order of a product's sums.
// kernels/gpu_lanes.h says what `lanes` can do.

#include "base/portable.h"

namespace overspill::element {

// What most formats leave as it is.
struct Format {
  static constexpr U32 kScaleBytes = 0;     // Of a group, if its scale is kept apart.
  static constexpr bool kIsRagged = false;  // Whether a row can end within a group.
};

}  // namespace overspill::element
