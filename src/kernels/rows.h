#pragma once

// What the kernels for stored rows have in common on every processor. NVRTC compiles it too.

#include "formats/formats.h"
#include "kernels/element.h"

namespace overspill::element {

// A row's terms take turns among some running sums, which are then folded in half until one is
// left. So AVX2, AVX-512 and the GPU give the same bits. The baseline rounds each term too, since
// it has no fused multiply-add.
inline constexpr U32 kValueSums = 64;  // For floats or a scaled format, a term is a value.
inline constexpr U32 kRunSums = 32;    // For any other, it is a run.

template <typename Value, U32 kCount>
OVERSPILL_ELEMENT Value folded(const Array<Value, kCount>& sums) {
  if constexpr (kCount == 1) {
    return sums[0];
  } else {
    Array<Value, kCount / 2> half;
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kCount / 2; ++i) half[i] = sums[i] + sums[i + kCount / 2];
    return folded(half);
  }
}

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
  // For a scaled format, whose `scales` are always those of the whole band.
  U32 skipped_rows;  // Of the whole band, before these.
  Scaling scaling;
  Array<U32, kMostPlanes> plane_offsets;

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

OVERSPILL_ELEMENT U16 narrowed(FloatType type, float value) {
  return type == FloatType::kBFloat16 ? BFloat16::narrow(value) : Float16::narrow(value);
}

OVERSPILL_ELEMENT void store(FloatType type, void* outputs, U64 index, float value) {
  if (type == FloatType::kFloat32) {
    static_cast<float*>(outputs)[index] = value;
  } else {
    static_cast<U16*>(outputs)[index] = narrowed(type, value);
  }
}

// Processors fill up a row with different numbers of zeros, which can change the sign of a zero.
OVERSPILL_ELEMENT void store_sum(FloatType type, void* outputs, U64 index, float sum) {
  store(type, outputs, index, sum + 0.0F);
}

}  // namespace overspill::element
