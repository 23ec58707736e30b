#pragma once

// Decoding one stored row, or multiplying by it, with any lanes. NVRTC compiles it too.

#include "formats/formats.h"

namespace overspill::element {

// A product is summed in this many running sums, by position, and these are then folded in half
// until one is left. So every processor gives the same bits.
inline constexpr U32 kSums = 32;

// One band of one matrix.
struct BandArgs {
  const U8* codes;
  const U8* scales;
  U32 row_bytes;
  U32 row_scale_bytes;
  U32 first_row;  // Among the matrix's stored rows.
  U32 rows;
  U32 columns;
  U32 weave_down;
  U32 weave_across;

  [[nodiscard]] OVERSPILL_ELEMENT const U8* codes_of(U64 row) const {
    return codes + row * row_bytes;
  }
  [[nodiscard]] OVERSPILL_ELEMENT const U8* scales_of(U64 row) const {
    return scales + row * row_scale_bytes;
  }
  // Where one of the band's rows belongs in the matrix.
  [[nodiscard]] OVERSPILL_ELEMENT U32 place_of(U32 row) const {
    const U32 stored = first_row + row;
    if (weave_across == 1) return stored;
    const U32 in_grid = stored % (weave_down * weave_across);
    return stored - in_grid + in_grid % weave_across * weave_down + in_grid / weave_across;
  }
};

// Calls `emit(first, at, values)` for the values from `first + at` on, where `first` is a multiple
// of kSums. A ragged row is filled up to one with zeros.
template <typename Format, typename Lanes, typename Emit>
OVERSPILL_ELEMENT void for_each_value(const Lanes& lanes, const U8* codes, const U8* scales,
                                      U32 columns, const Emit& emit) {
  U32 first = 0;
  const auto emit_from_first = [&](U32 at, auto values) { emit(first, at, values); };
  for (; first + Format::kValues <= columns; first += Format::kValues) {
    Lanes::look_ahead(codes, Format::kBytes);
    Format::decode(lanes, codes, scales, emit_from_first);
    codes += Format::kBytes;
    scales += Format::kScaleBytes;
  }
  if constexpr (Format::kIsRagged) {
    if (first == columns) return;
    U8 last[Format::kBytes] = {};  // NOLINT(modernize-avoid-c-arrays)
    const U32 bytes = (columns - first) * (Format::kBytes / Format::kValues);
    for (U32 i = 0; i < bytes; ++i) last[i] = codes[i];
    Format::decode(lanes, last, scales, emit_from_first);
  }
}

}  // namespace overspill::element
