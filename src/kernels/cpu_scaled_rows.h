#pragma once

// Decoding rows of a scaled format on a CPU, and multiplying by them as by floats.

#include "kernels/cpu_block_values.h"
#include "kernels/cpu_float_rows.h"

namespace overspill::OVERSPILL_TARGET {

using Planes = element::Planes<ScaleLoads>;

// Calls `visit(column, i, values)` with vector i of each kStretch values from `column` on.
// `values_at(row, column)` gives the class that decodes a block.
template <typename Format, U32 kStretch>
OVERSPILL_ELEMENT void for_each_vector(const BandArgs& band, U32 row, U32 column, U32 stop,
                                       const auto& values_at, const auto& visit) {
  const auto bytes = [](U64 values) { return values / Format::kValues * Format::kBytes; };
  const U8* codes = band.codes_of(row) + bytes(column);
  row += band.skipped_rows;
  const U32 width = 1U << band.scaling.column_shift;
  const U32 row_start = Format::kIsFlat ? row * band.columns : 0;  // Only its low bits matter.
  U32 end = column + width - ((row_start + column) & (width - 1));
  auto block = values_at(row, column);
  constexpr U32 kStep = decltype(block)::kStep;
  for (;; column += kStretch, codes += bytes(kStretch)) {
    fetch(codes + kFetchAheadBytes, 1);
    OVERSPILL_UNROLL
    for (U32 at = 0; at < kStretch; at += kStep) {
      if (column + at >= stop) return;
      if (column + at == end) {
        block = values_at(row, end);
        end += width;
      }
      const auto values = block.decode(codes + bytes(at));
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kStep / kWidth; ++i) visit(U64{column}, U64{at / kWidth + i}, values[i]);
    }
  }
}

template <typename Format>
__attribute__((flatten)) void decode_scaled(const BandArgs& rows, U32 row, U32 first, U32 columns,
                                            float* __restrict__ to) {
  if (columns == 0) return;
  const BandArgs band = rows;  // Which no store can then be taken to change.
  const Planes planes(band);
  if (element::is_ragged(band)) {
    for (U32 i = 0; i < columns; ++i) to[i] = planes.value_at<Format>(band, row, first + i);
    return;
  }
  with_values_for<Format>(band, [&]<typename Values>() {
    for_each_vector<Format, Values::kStep>(
        band, row, first, first + columns,
        [&](U32 of, U32 column) { return Values(Format::factor(planes, of, column)); },
        [&](U64 column, U64 i, Floats values) {
          __builtin_memcpy(to + (column - first) + i * kWidth, &values, sizeof(values));
        });
  });
}

using ValueSums = Array<Floats, kValueSums / kWidth>;

OVERSPILL_ELEMENT ValueSums add_products(ValueSums sums, const float* values, const float* inputs,
                                         U32 count) {
  for (U64 first = 0; first < count; first += kValueSums) {
    OVERSPILL_UNROLL
    for (U64 i = 0; i < kValueSums / kWidth; ++i) {
      const U64 at = first + i * kWidth;
      sums[i] = multiply_add(load<Floats>(values + at), load<Floats>(inputs + at), sums[i]);
    }
  }
  return sums;
}

// Decodes a stretch into the first-level cache, once for all the vectors.
__attribute__((noinline)) inline void multiply_decoded(decltype(RowKernels::decode) decode,
                                                       const BandArgs& band, FloatType type,
                                                       const RowVector* vectors, U32 count) {
  constexpr U32 kStretchValues = 1024;
  alignas(kLineBytes) Array<float, kStretchValues> values;
  Array<ValueSums, kMostRowVectors> sums;
  for (U32 row = 0; row < band.rows; ++row) {
    for (U32 v = 0; v < count; ++v) sums[v] = {};
    for (U32 first = 0; first < band.columns; first += kStretchValues) {
      const U32 left = band.columns - first;
      const U32 columns = left < kStretchValues ? left : kStretchValues;
      decode(band, row, first, columns, &values[0]);
      for (U32 i = columns; i % kValueSums != 0; ++i) values[i] = 0;
      for (U32 v = 0; v < count; ++v) {
        const float* inputs = static_cast<const float*>(vectors[v].inputs) + first;
        sums[v] = add_products(sums[v], &values[0], inputs, columns);
      }
    }
    for (U32 v = 0; v < count; ++v) {
      element::store_sum(type, vectors[v].outputs, band.place_of(row),
                         folded_lanes<kWidth>(folded(sums[v])));
    }
  }
}

// For one vector, whose sums stay in registers.
template <typename Format>
OVERSPILL_ELEMENT void multiply_by_one(const BandArgs& band, FloatType type, RowVector vector,
                                       const auto& values_at) {
  const auto* inputs = static_cast<const float*>(vector.inputs);
  for (U32 row = 0; row < band.rows; ++row) {
    ValueSums sums{};
    for_each_vector<Format, kValueSums>(
        band, row, 0, band.columns, values_at, [&](U64 column, U64 i, Floats values) {
          sums[i] = multiply_add(values, load<Floats>(inputs + column + i * kWidth), sums[i]);
        });
    element::store_sum(type, vector.outputs, band.place_of(row),
                       folded_lanes<kWidth>(folded(sums)));
  }
}

template <typename Format>
__attribute__((flatten)) void multiply_scaled(const BandArgs& rows, bool /*goes_on*/,
                                              FloatType type, const RowVector* vectors, U32 count) {
  if (kWidth == 4 || count > 1 || rows.columns == 0 || element::is_ragged(rows))
    return multiply_decoded(decode_scaled<Format>, rows, type, vectors, count);
  const BandArgs band = rows;
  const Planes planes(band);
  with_values_for<Format>(band, [&]<typename Values>() {
    if constexpr (Format::kHasByteScales) {
      Array<Values, 256> blocks;
      for (U32 code = 0; code < 256; ++code) blocks[code] = Values(Format::factor_of(planes, code));
      multiply_by_one<Format>(band, type, vectors[0], [&](U32 row, U32 column) {
        return blocks[Format::scale_code(planes, row, column)];
      });
    } else {
      multiply_by_one<Format>(band, type, vectors[0], [&](U32 row, U32 column) {
        return Values(Format::factor(planes, row, column));
      });
    }
  });
}

}  // namespace overspill::OVERSPILL_TARGET
