#pragma once

// A format says how a group of consecutive values in a row is stored, once for every processor. It
// has two steps, so that a processor can take the first for one group during the second for the
// group before:
//
//   unpack(lanes, codes, scales, unpacked)  fills its `Unpacked<Lanes>`, such as the scales.
//   decode(lanes, codes, unpacked, emit)    gives `emit` the values in order, `Lanes::kStep` at a
//                                           time.
//
// kernels/gpu_lanes.h says what `lanes` can do.

#include "base/portable.h"

namespace overspill::element {

// What most formats leave as it is.
struct Format {
  static constexpr U32 kScaleBytes = 0;     // Of a group, if its scale is kept apart.
  static constexpr bool kIsRagged = false;  // Whether a row can end within a group.
};

}  // namespace overspill::element
