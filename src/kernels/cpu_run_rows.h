#pragma once

// Decoding rows of quantized runs on a CPU, and multiplying by them in fixed point.

#include <type_traits>

#include "kernels/cpu_lanes.h"
#include "kernels/cpu_rows.h"

namespace overspill::OVERSPILL_TARGET {

using element::FixedRun;
using element::kRunSums;
using element::kRunValues;

template <typename Format>
__attribute__((flatten)) void decode_runs(const BandArgs& band, U32 row, U32 first, U32 columns,
                                          float* __restrict__ to) {
  const U64 skipped = first / Format::kValues;
  const U8* codes = band.codes_of(row) + skipped * Format::kBytes;
  const U8* scales = band.scales_of(row) + skipped * Format::kScaleBytes;
  for (U64 group = 0; group < columns / Format::kValues; ++group) {
    const RowLanes lanes{codes + group * Format::kBytes, scales + group * Format::kScaleBytes};
    fetch(lanes.codes + kFetchAheadBytes, Format::kBytes);
    OVERSPILL_UNROLL
    for (U32 index = 0; index < Format::kValues / kRunValues; ++index) {
      const element::Run<RowLanes> run = Format::unpack(lanes, index);
      const auto halves = __builtin_bit_cast(Array<U8, kRunValues>, run.codes);
      Array<U8, kRunValues> bytes = halves;
      if constexpr (Format::kIsPaired) {
        OVERSPILL_VECTORIZE
        for (U64 i = 0; i < 16; ++i) {
          bytes[2 * i] = halves[i];
          bytes[2 * i + 1] = halves[16 + i];
        }
      }
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kRunValues; i += kWidth, to += kWidth) {
        const Words each = load_bytes(&bytes[i]);
        const U32 half = Format::kHasTwoScales ? i / 16 : 0;
        const Floats values =
            element::value_of<Format>(each, to_floats(each), run.scales[half], run.minimums[half]);
        __builtin_memcpy(to, &values, sizeof(values));
      }
    }
  }
}

template <typename Format>
inline constexpr InputLayout kLayoutFor =
    element::kHasWideCodes<Format>&& TileLanes<Format::kBytes>::kMultipliesShorts
        ? InputLayout::kShortRuns
    : Format::kIsPaired ? InputLayout::kPairedRuns
                        : InputLayout::kRuns;

template <InputLayout kLayout>
__attribute__((flatten)) void prepare_runs(const float* values, U32 columns, FloatType type,
                                           void* to) {
  constexpr bool kIsPaired = kLayout == InputLayout::kPairedRuns;
  static_assert(sizeof(FixedRun) == kRunValues * sizeof(float));
  for (U64 run = 0; run < columns / kRunValues; ++run) {
    const auto input = [&](U32 i) { return values[run * kRunValues + i]; };
    FixedRun& fixed = static_cast<FixedRun*>(to)[run];
    fixed =
        type != FloatType::kBFloat16
            ? element::to_fixed_point<element::kLimbsFor<FloatType::kFloat32>, kIsPaired>(input)
            : element::to_fixed_point<element::kLimbsFor<FloatType::kBFloat16>, kIsPaired>(input);
#ifdef __AVX2__
    if constexpr (kLayout == InputLayout::kShortRuns) as_shorts(fixed);
#endif
  }
}

// Up to kWidth rows from `first` on. Meanwhile it fetches the next such tile, in the order in which
// that is stored.
template <typename Format, U32 kLimbs, bool kIsSingle = false>
__attribute__((flatten)) void multiply_tile(const BandArgs& band, U32 first, bool goes_on,
                                            FloatType type, const RowVector* vectors, U32 count) {
  constexpr U32 kRuns = Format::kValues / kRunValues;
  const U32 rows = band.rows - first < kWidth ? band.rows - first : kWidth;
  Array<U64, kWidth> offsets;
  Array<U64, kWidth> scale_offsets;
  for (U32 lane = 0; lane < kWidth; ++lane) {
    const U64 row = lane < rows ? lane : 0;
    offsets[lane] = row * band.row_bytes;
    scale_offsets[lane] = row * band.row_scale_bytes;
  }
  Array<Array<Floats, kRunSums>, kMostRowVectors> sums;
  for (U32 v = 0; v < count; ++v) sums[v] = {};

  TileLanes<Format::kBytes> lanes{band.codes_of(first), &offsets[0], band.scales_of(first),
                                  &scale_offsets[0]};
  const U32 next = goes_on || first + rows < band.rows ? first + rows : first;
  const U8* next_codes = band.codes_of(next);
  const U8* next_scales = band.scales_of(next);
  for (U64 start = 0; start < band.columns / kRunValues; start += kRuns) {
    // Or GCC keeps them in vector registers, and takes each out with an instruction.
    asm("" : "+m"(offsets), "+m"(scale_offsets));
    OVERSPILL_UNROLL
    for (U32 index = 0; index < kRuns; ++index) {
      constexpr U32 kStep = kWidth * Format::kBytes / kRuns;
      fetch(next_codes + (start + index) * kStep, kStep);
      const auto run = Format::unpack(lanes, index);
      U32 v = 0;
      do {
        const FixedRun& inputs = static_cast<const FixedRun*>(vectors[v].inputs)[start + index];
        element::add_product<Format, kLimbs>(run, inputs, sums[v][start % kRunSums + index]);
      } while (!kIsSingle && ++v < count);
    }
    fetch(next_scales, kWidth * Format::kScaleBytes);
    next_scales += kWidth * Format::kScaleBytes;
    lanes.codes += Format::kBytes;
    lanes.scales += Format::kScaleBytes;
  }
  for (U32 v = 0; v < count; ++v) {
    const Floats totals = folded(sums[v]);
    for (U32 lane = 0; lane < rows; ++lane) {
      element::store_sum(type, vectors[v].outputs, band.place_of(first + lane), totals[lane]);
    }
  }
}

inline void fetch_tile(const BandArgs& band) {
  const U64 rows = band.rows < kWidth ? band.rows : kWidth;
  fetch(band.scales, rows * band.row_scale_bytes);
  fetch(band.codes, rows * band.row_bytes);
}

// With no loop over the vectors, AVX2 can keep a run in its few registers. These formats gain a
// tenth by that. The others gain little or lose, and would only slow the build.
template <typename Format>
inline constexpr bool kHasKernelForOne = kWidth == 8 && (std::is_same_v<Format, element::Q2K> ||
                                                         std::is_same_v<Format, element::Q4K> ||
                                                         std::is_base_of_v<element::Iq4Nl, Format>);

template <typename Format>
void multiply_runs(const BandArgs& band, bool goes_on, FloatType type, const RowVector* vectors,
                   U32 count) {
  constexpr U32 kLimbs = element::kLimbsFor<FloatType::kFloat32>;
  auto multiply = multiply_tile<Format, kLimbs>;
  if (count == 1) multiply = multiply_tile<Format, kLimbs, kHasKernelForOne<Format>>;
  if (type == FloatType::kBFloat16)
    multiply = multiply_tile<Format, element::kLimbsFor<FloatType::kBFloat16>>;
  for (U32 first = 0; first < band.rows; first += kWidth) {
    multiply(band, first, goes_on, type, vectors, count);
  }
}

}  // namespace overspill::OVERSPILL_TARGET
