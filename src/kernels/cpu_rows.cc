// Each encoding's kernels. Compiled once for each instruction set, as cpu_target.cc is.

#include "kernels/cpu_block_values.h"
#include "kernels/cpu_kernels.h"
#include "kernels/cpu_lanes.h"

namespace overspill::OVERSPILL_TARGET {
namespace {

using element::BandArgs;
using element::FixedRun;
using element::folded;
using element::kRunSums;
using element::kRunValues;
using element::kValueSums;

constexpr U32 kLineBytes = 64;

// Into the second-level cache. The processor's own prefetcher stops at each page.
OVERSPILL_ELEMENT void fetch(const U8* at, U64 bytes) {
  for (U64 line = 0; line < bytes; line += kLineBytes) __builtin_prefetch(at + line, 0, 2);
}

// ---- Rows of floats

constexpr U32 kFetchAheadBytes = 4096;
// As many as leave room in the registers for their sums, or for half of them in each of two passes.
constexpr U32 kVectorsAtOnce = kWidth == 16 ? 4 : kWidth == 8 ? 3 : 1;

template <U32 kCount>
OVERSPILL_ELEMENT float folded_lanes(Vector<float, kCount> sums) {
  if constexpr (kCount == 2) {
    return sums[0] + sums[1];
  } else {
    const auto halves = __builtin_bit_cast(Array<Vector<float, kCount / 2>, 2>, sums);
    return folded_lanes<kCount / 2>(halves[0] + halves[1]);
  }
}

// Calls `visit(bytes, column)` for each kValueSums values. The last are filled up with zeros.
template <typename Format>
OVERSPILL_ELEMENT void for_each_stretch(const U8* row, U64 columns, const auto& visit) {
  U64 column = 0;
  for (; column + kValueSums <= columns; column += kValueSums) {
    fetch(row + column * Format::kBytes + kFetchAheadBytes, kValueSums * Format::kBytes);
    visit(row + column * Format::kBytes, column);
  }
  if (column == columns) return;
  Array<U8, kValueSums * Format::kBytes> last{};
  __builtin_memcpy(&last, row + column * Format::kBytes, (columns - column) * Format::kBytes);
  visit(&last[0], column);
}

template <typename Format>
__attribute__((flatten)) void decode_floats(const BandArgs& band, U32 row, U32 first, U32 columns,
                                            float* to) {
  const U8* start = band.codes_of(row) + U64{first} * Format::kBytes;
  for_each_stretch<Format>(start, columns, [&](const U8* bytes, U64 column) {
    for (U64 i = 0; i < kValueSums && column + i < columns; i += kWidth) {
      const Floats values = load_floats<Format::kType>(bytes + i * Format::kBytes);
      if (column + i + kWidth <= columns) {
        __builtin_memcpy(to + column + i, &values, sizeof(values));
      } else {
        const Floats last = values;
        __builtin_memcpy(to + column + i, &last, (columns - column - i) * sizeof(float));
      }
    }
  });
}

void prepare_floats(const float* values, U32 columns, FloatType /*type*/, void* to) {
  const U32 zeros = (kValueSums - columns % kValueSums) % kValueSums;
  __builtin_memcpy(to, values, columns * sizeof(float));
  __builtin_memset(static_cast<float*>(to) + columns, 0, zeros * sizeof(float));
}

template <typename Format, U32 kVectors>
OVERSPILL_ELEMENT void multiply_float_row(const BandArgs& band, U32 row, FloatType type,
                                          const RowVector* vectors) {
  constexpr U32 kSums = kValueSums / kWidth;
  constexpr U32 kSumsInPass = kWidth == 8 && kVectors > 1 ? kSums / 2 : kSums;
  Array<Array<Floats, kSums>, kVectors> sums{};
  OVERSPILL_UNROLL
  for (U64 first = 0; first < kSums; first += kSumsInPass) {
    for_each_stretch<Format>(band.codes_of(row), band.columns, [&](const U8* bytes, U64 column) {
      OVERSPILL_UNROLL
      for (U64 step = 0; step < kSumsInPass; ++step) {
        const U64 i = first + step;
        const Floats values = load_floats<Format::kType>(bytes + i * kWidth * Format::kBytes);
        OVERSPILL_UNROLL
        for (U32 v = 0; v < kVectors; ++v) {
          const float* inputs = static_cast<const float*>(vectors[v].inputs) + column + i * kWidth;
          sums[v][i] = multiply_add(values, load<Floats>(inputs), sums[v][i]);
        }
      }
    });
  }
  OVERSPILL_UNROLL
  for (U32 v = 0; v < kVectors; ++v) {
    element::store_sum(type, vectors[v].outputs, band.place_of(row),
                       folded_lanes<kWidth>(folded(sums[v])));
  }
}

// Takes kVectors at a time, and leaves the rest to a narrower copy of itself.
template <typename Format, U32 kVectors = kVectorsAtOnce>
__attribute__((flatten)) void multiply_float_rows(const BandArgs& band, U32 first, U32 stop,
                                                  FloatType type, const RowVector* vectors,
                                                  U32 count) {
  for (; count >= kVectors; count -= kVectors, vectors += kVectors) {
    for (U32 row = first; row < stop; ++row)
      multiply_float_row<Format, kVectors>(band, row, type, vectors);
  }
  if constexpr (kVectors > 1)
    multiply_float_rows<Format, kVectors - 1>(band, first, stop, type, vectors, count);
}

void fetch_floats(const BandArgs& band) { fetch(band.codes, kFetchAheadBytes); }

template <typename Format>
void multiply_floats(const BandArgs& band, bool /*goes_on*/, FloatType type,
                     const RowVector* vectors, U32 count) {
  constexpr U32 kRows = 8;  // They stay in the cache from one vector to the next.
  for (U32 first = 0; first < band.rows; first += kRows) {
    const U32 stop = band.rows - first < kRows ? band.rows : first + kRows;
    multiply_float_rows<Format>(band, first, stop, type, vectors, count);
  }
}

// ---- Rows of a scaled format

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
__attribute__((noinline)) void multiply_decoded(decltype(RowKernels::decode) decode,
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

// ---- Quantized rows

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

template <bool kIsPaired>
__attribute__((flatten)) void prepare_runs(const float* values, U32 columns, FloatType type,
                                           void* to) {
  static_assert(sizeof(FixedRun) == kRunValues * sizeof(float));
  for (U64 run = 0; run < columns / kRunValues; ++run) {
    const auto input = [&](U32 i) { return values[run * kRunValues + i]; };
    static_cast<FixedRun*>(to)[run] =
        type != FloatType::kBFloat16
            ? element::to_fixed_point<element::kLimbsFor<FloatType::kFloat32>, kIsPaired>(input)
            : element::to_fixed_point<element::kLimbsFor<FloatType::kBFloat16>, kIsPaired>(input);
  }
}

// Up to kWidth rows from `first` on. Meanwhile it fetches the next such tile, in the order in which
// that is stored.
template <typename Format, U32 kLimbs>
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
      } while (++v < count);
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

void fetch_tile(const BandArgs& band) {
  const U64 rows = band.rows < kWidth ? band.rows : kWidth;
  fetch(band.scales, rows * band.row_scale_bytes);
  fetch(band.codes, rows * band.row_bytes);
}

template <typename Format>
void multiply_runs(const BandArgs& band, bool goes_on, FloatType type, const RowVector* vectors,
                   U32 count) {
  const auto multiply = type != FloatType::kBFloat16
                            ? multiply_tile<Format, element::kLimbsFor<FloatType::kFloat32>>
                            : multiply_tile<Format, element::kLimbsFor<FloatType::kBFloat16>>;
  for (U32 first = 0; first < band.rows; first += kWidth) {
    multiply(band, first, goes_on, type, vectors, count);
  }
}

template <typename Format>
constexpr RowKernels kernels_of() noexcept {
  if constexpr (Format::kFamily == element::Family::kScaled) {
    return {decode_scaled<Format>, InputLayout::kFloats, prepare_floats, fetch_floats,
            multiply_scaled<Format>};
  } else if constexpr (Format::kFamily == element::Family::kRuns) {
    return {decode_runs<Format>, Format::kIsPaired ? InputLayout::kPairedRuns : InputLayout::kRuns,
            prepare_runs<Format::kIsPaired>, fetch_tile, multiply_runs<Format>};
  } else {
    return {decode_floats<Format>, InputLayout::kFloats, prepare_floats, fetch_floats,
            multiply_floats<Format>};
  }
}

}  // namespace

#define OVERSPILL_ROW_KERNELS(Format) kernels_of<element::Format>(),
// NOLINTNEXTLINE(modernize-avoid-c-arrays): see cpu_target.cc.
extern const RowKernels kRowKernels[] = {OVERSPILL_FORMATS(OVERSPILL_ROW_KERNELS)};

}  // namespace overspill::OVERSPILL_TARGET
