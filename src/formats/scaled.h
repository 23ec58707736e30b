#pragma once

// A scaled format has a code of 4 or 8 bits for each value, and keeps its scales in planes that
// follow all of a band's codes. A block of values shares a scale, and may span rows.
//
// A value is `(level(code) - zero) * scale`, rounded as the format's own tool rounds it. That
// rounding is part of the value, so products multiply floats, and not codes.

#include "formats/floats.h"

namespace overspill::element {

inline constexpr U32 kMostPlanes = 4;
// A block has at least so many columns. Rows that are no multiple of it are decoded value by value.
inline constexpr U32 kLeastBlockColumns = 16;
inline constexpr U8 kWholeSide = 30;  // As a shift: a block is as long as the band, or as wide.

// What a file may choose, within one format.
struct Scaling {
  U8 row_shift = 0;  // A block has 2^row_shift rows and 2^column_shift columns.
  U8 column_shift = 6;
  FloatType scale_type = FloatType::kFloat32;
  FloatType rounding = FloatType::kFloat32;
  bool is_extended = false;  // Whether it has the format's optional planes.

  bool operator==(const Scaling&) const = default;

  static OVERSPILL_ELEMENT U64 blocks(U64 length, U8 shift) {
    return shift == kWholeSide ? 1 : (length + (U64{1} << shift) - 1) >> shift;
  }
  // A band has fewer than 2^32 scales.
  [[nodiscard]] OVERSPILL_ELEMENT U32 block_at(U32 row, U32 column, U32 columns) const {
    return (row >> row_shift) * (((columns - 1) >> column_shift) + 1) + (column >> column_shift);
  }
  [[nodiscard]] OVERSPILL_ELEMENT U64 blocks_in(U64 rows, U64 columns) const {
    return blocks(rows, row_shift) * blocks(columns, column_shift);
  }
  [[nodiscard]] OVERSPILL_ELEMENT U64 block_rows() const {
    return row_shift == kWholeSide ? 1 : U64{1} << row_shift;
  }
};

struct PlaneLayout {
  Array<U64, kMostPlanes> bytes;
  U64 cut_rows;  // A band can be cut at multiples of this, and each plane is then cut too.
};

struct Factor {
  float scale;
  float zero = 0;
};

// Each format also has kName, `layout(rows, columns, scaling)`, and
// `factor(planes, row, column)`, whose planes are those of kernels/scaled_rows.h. One of 4 bits has
// `level(code)`.
struct Scaled {
  static constexpr Family kFamily = Family::kScaled;
  static constexpr U32 kValues = 2;  // In a byte.
  static constexpr U32 kBytes = 1;
  static constexpr U32 kScaleBytes = 0;
  static constexpr bool kIsFlat = false;      // Whether a block goes on into the next row.
  static constexpr bool kHasSignBit = false;  // Whether the last 8 levels negate the first.
  // Whether `factor` is `factor_of(planes, scale_code(planes, row, column))`, of a byte.
  static constexpr bool kHasByteScales = false;
  static constexpr U32 kEarlierNibble = 0;  // The bit at which it starts.
};

}  // namespace overspill::element
