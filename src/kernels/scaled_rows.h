#pragma once

// What the kernels for scaled formats have in common on every processor.

#include "kernels/rows.h"

namespace overspill::element {

template <typename Format>
OVERSPILL_ELEMENT U32 code_in(U32 word, U32 index) {
  if constexpr (Format::kValues == 1) return word >> 8 * index & 0xffU;
  return word >> (4 * index ^ Format::kEarlierNibble) & 15U;
}

OVERSPILL_ELEMENT bool is_ragged(const BandArgs& band) {
  return band.columns % kLeastBlockColumns != 0;
}

// The scales of a band. `Loads` reads numbers at any alignment.
template <typename Loads>
struct Planes {
  Array<const U8*, kMostPlanes> starts{};
  Scaling scaling;
  U32 columns;

  OVERSPILL_ELEMENT explicit Planes(const BandArgs& band)
      : scaling(band.scaling), columns(band.columns) {
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kMostPlanes; ++i) starts[i] = band.scales + band.plane_offsets[i];
  }

  [[nodiscard]] OVERSPILL_ELEMENT U32 byte(U32 plane, U32 index) const {
    return starts[plane][index];
  }
  [[nodiscard]] OVERSPILL_ELEMENT float number(U32 plane, FloatType type, U32 index) const {
    return Loads::number(type, starts[plane], index);
  }
  static OVERSPILL_ELEMENT float fp8_level(U32 code) {
    return Loads::widen(Fp8::half_of((code ^ 128U) - 128U)) * Fp8::kPerHalf;
  }

  template <typename Format>
  [[nodiscard]] OVERSPILL_ELEMENT float value(U32 code, Factor factor) const {
    float exact = factor.scale;
    if constexpr (Format::kValues == 1) {
      exact *= fp8_level(code);
    } else {
      exact *= Format::level(code) - factor.zero;
    }
    if (scaling.rounding == FloatType::kFloat32) return exact;
    const U16 bits = narrowed(scaling.rounding, exact);
    return scaling.rounding == FloatType::kBFloat16 ? BFloat16::widen(bits) : Loads::widen(bits);
  }

  // For a row of any length.
  template <typename Format>
  [[nodiscard]] OVERSPILL_ELEMENT float value_at(const BandArgs& band, U32 row, U32 column) const {
    const U32 byte = band.codes_of(row)[column / Format::kValues];
    return value<Format>(code_in<Format>(byte, column % Format::kValues),
                         Format::factor(*this, band.skipped_rows + row, column));
  }
};

}  // namespace overspill::element
