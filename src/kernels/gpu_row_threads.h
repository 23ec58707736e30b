#pragma once

// What one GPU thread does to decode stored rows, or to multiply by them. Tests run it on the host.

#include "kernels/gpu_lanes.h"
#include "kernels/scaled_rows.h"

namespace overspill::element {

inline constexpr U32 kBlockThreads = 256;
inline constexpr U32 kWarpThreads = 32;
inline constexpr U32 kRowsPerWarp = 4;   // In a product.
inline constexpr U32 kThreadValues = 8;  // Side by side, where a thread takes less than a run.

template <typename Visit>
OVERSPILL_ELEMENT auto with_type(FloatType type, const Visit& visit) {
  if (type == FloatType::kFloat32) return visit(F32{});
  return type == FloatType::kBFloat16 ? visit(Bf16{}) : visit(F16{});
}

// What every group of a quantized band has, if its first does.
template <typename Format>
inline constexpr U32 kGroupAlignment = Format::kBytes % 16 == 0 ? 16 : 2 - Format::kBytes % 2;

template <typename Format, typename Lanes>
OVERSPILL_ELEMENT Run<Lanes> unpack_run(const BandArgs& band, U32 row, U32 run) {
  constexpr U32 kRuns = Format::kValues / kRunValues;
  const U64 group = run / kRuns;
  return Format::unpack(Lanes{band.codes_of(row) + group * Format::kBytes,
                              band.scales_of(row) + group * Format::kScaleBytes},
                        run % kRuns);
}

struct GpuScaleLoads {
  static OVERSPILL_ELEMENT float widen(U16 half) { return widen_half(half); }
  static OVERSPILL_ELEMENT float number(FloatType type, const U8* numbers, U64 index) {
    return load_float(type, numbers, index);
  }
};

// The values from column `first` on, of a row that is not ragged. They are all in one block.
template <typename Format>
OVERSPILL_ELEMENT Array<float, kThreadValues> scaled_values(const BandArgs& band, U32 row,
                                                            U32 first) {
  const Planes<GpuScaleLoads> planes(band);
  const U8* codes = band.codes_of(row) + U64{first} * Format::kBytes / Format::kValues;
  const auto word = [&](U32 at) {
    const bool is_aligned = reinterpret_cast<U64>(codes) % 4 == 0;
    return is_aligned ? load_aligned<U32>(codes + at) : GpuLanes<1>{codes, nullptr}.word(at);
  };
  const Array<U32, 2> words{word(0), Format::kValues == 1 ? word(4) : 0};
  const Factor factor = Format::factor(planes, band.skipped_rows + row, first);
  Array<float, kThreadValues> values;
  OVERSPILL_UNROLL
  for (U32 i = 0; i < kThreadValues; ++i) {
    constexpr U32 kInWord = 4 * Format::kValues;
    values[i] =
        planes.template value<Format>(code_in<Format>(words[i / kInWord], i % kInWord), factor);
  }
  return values;
}

// The same of a ragged row, with zeros past its end.
template <typename Format>
OVERSPILL_ELEMENT Array<float, kThreadValues> ragged_values(const BandArgs& band, U32 row,
                                                            U32 first) {
  const Planes<GpuScaleLoads> planes(band);
  Array<float, kThreadValues> values{};
  OVERSPILL_DO_NOT_UNROLL
  for (U32 column = first; column < first + kThreadValues; ++column) {
    // Indexing by a variable would take them out of registers.
    OVERSPILL_UNROLL
    for (U32 i = 1; i < kThreadValues; ++i) values[i - 1] = values[i];
    values[kThreadValues - 1] =
        column < band.columns ? planes.template value_at<Format>(band, row, column) : 0;
  }
  return values;
}

// ---- Decoding

// Up to kMostParts bands of one encoding and size, of any matrices.
struct DecodeArgs {
  static constexpr U32 kMostParts = 64;
  struct Part {
    const U8* codes;
    const U8* scales;
    void* outputs;
    U32 first_row;
    U32 skipped_rows;
  };

  BandArgs band;  // But for what each part has of its own.
  FloatType type;
  U32 count;
  U32 blocks_per_part;
  Array<Part, kMostParts> parts;
};

template <typename Format, U32 kAlignment>
OVERSPILL_ELEMENT Array<float, kThreadValues> decode_values(const BandArgs& band, U32 row,
                                                            U32 first) {
  Array<float, kThreadValues> values{};
  if constexpr (Format::kFamily == Family::kScaled) {
    values = is_ragged(band) ? ragged_values<Format>(band, row, first)
                             : scaled_values<Format>(band, row, first);
  } else if constexpr (Format::kFamily == Family::kRuns) {
    const auto run = unpack_run<Format, GpuLanes<kAlignment, true>>(band, row, first / kRunValues);
    const U32 quarter = first % kRunValues / kThreadValues;
    // Indexing by a variable would take the run out of registers.
    Array<U32, 2> words{};
    OVERSPILL_UNROLL
    for (U32 i = 0; i < 8; ++i) {
      const U32 word = run.codes[i / 4].words[i % 4];
      if ((Format::kIsPaired ? i % 4 : i / 2) == quarter)
        words[Format::kIsPaired ? i / 4 : i % 2] = word;
    }
    const bool is_second = Format::kHasTwoScales && quarter >= 2;
    const float scale = is_second ? run.scales[1] : run.scales[0];
    const float minimum = is_second ? run.minimums[1] : run.minimums[0];
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kThreadValues; ++i) {
      const U32 code =
          (Format::kIsPaired ? words[i % 2] >> i / 2 * 8 : words[i / 4] >> i % 4 * 8) & 0xffU;
      values[i] = value_of<Format>(code, static_cast<float>(code), scale, minimum);
    }
  } else if constexpr (kAlignment == 16) {
    const auto stored = StoredFloats<Format::kType, kThreadValues>::template load<16>(
        band.codes_of(row) + U64{first} * Format::kBytes);
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kThreadValues; ++i) values[i] = stored(i);
  } else {
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kThreadValues; ++i) {
      if (first + i < band.columns)
        values[i] = load_float(Format::kType, band.codes_of(row), first + i);
    }
  }
  return values;
}

// Stores the first `count` of them, or all.
template <typename Type>
OVERSPILL_ELEMENT void store_values(const Array<float, kThreadValues>& values, U32 count, U8* to) {
  if (count < kThreadValues || reinterpret_cast<U64>(to) % 16 != 0) {
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kThreadValues; ++i) {
      if (i < count) store(Type::kType, to, i, values[i]);
    }
    return;
  }
  const auto word = [&](U64 i) -> U32 {
    if constexpr (Type::kBytes == 4) return bits_of(values[i]);
    return narrowed(Type::kType, values[2 * i]) | U32{narrowed(Type::kType, values[2 * i + 1])}
                                                      << 16;
  };
  OVERSPILL_UNROLL
  for (U64 i = 0; i < kThreadValues * Type::kBytes / 4; i += 4) {
    store_aligned_piece(to + 4 * i, {{word(i), word(i + 1), word(i + 2), word(i + 3)}});
  }
}

template <typename Format>
OVERSPILL_ELEMENT void decode_thread(const DecodeArgs& args, U32 block, U32 thread_in_block) {
  const DecodeArgs::Part& part = args.parts[block / args.blocks_per_part];
  BandArgs band = args.band;
  band.codes = part.codes;
  band.scales = part.scales;
  band.first_row = part.first_row;
  band.skipped_rows = part.skipped_rows;
  const U32 thread = block % args.blocks_per_part * kBlockThreads + thread_in_block;
  const U32 row_threads = (band.columns + kThreadValues - 1) / kThreadValues;
  const U32 row = thread / row_threads;
  const U32 first = thread % row_threads * kThreadValues;
  if (row >= band.rows) return;

  constexpr U32 kAlignment = Format::kFamily == Family::kRuns     ? kGroupAlignment<Format>
                             : Format::kFamily == Family::kFloats ? 16
                                                                  : 1;
  const bool is_aligned = (reinterpret_cast<U64>(band.codes) | band.row_bytes) % kAlignment == 0;
  const auto values = is_aligned ? decode_values<Format, kAlignment>(band, row, first)
                                 : decode_values<Format, 1>(band, row, first);
  const U64 index = U64{band.place_of(row)} * band.columns + first;
  with_type(args.type, [&]<typename Type>(Type) {
    store_values<Type>(values, band.columns - first,
                       static_cast<U8*>(part.outputs) + index * Type::kBytes);
  });
}

// ---- Products

// See PairProducts and DenseProducts.
struct ProductArgs {
  BandArgs band;              // Without its addresses.
  const U8* const* matrices;  // Null if all pairs have `matrix`.
  const U8* matrix;
  bool is_dense;  // All pairs have the first of `matrices` and of `stored_rows`.
  const U32* stored_rows;
  U64 codes_offset;
  U64 scales_offset;
  const U8* inputs;
  U8* outputs;
  U32 pairs;
  U32 pairs_per_input;
  U32 matrix_rows;
  FloatType type;  // Of the inputs and outputs.
};

// A warp multiplies up to kRowsPerWarp rows by one vector.
struct WarpTask {
  BandArgs band;  // Those rows alone, which may be none.
  const U8* inputs;
  U8* outputs;
  FloatType type;

  // A thread with no row of its own repeats the first.
  [[nodiscard]] OVERSPILL_ELEMENT U32 row(U32 index) const { return index < band.rows ? index : 0; }
};

OVERSPILL_ELEMENT WarpTask task_of(const ProductArgs& args, U32 warp) {
  // Neighbours share what they can in the cache: the rows of the one matrix, or else their input.
  const bool is_dense = args.is_dense;
  const U32 neighbours = is_dense ? args.pairs : (args.band.rows + kRowsPerWarp - 1) / kRowsPerWarp;
  const U32 pair = is_dense ? warp % neighbours : warp / neighbours;
  const U32 first = (is_dense ? warp / neighbours : warp % neighbours) * kRowsPerWarp;
  if (pair >= args.pairs) return {};
  const U8* matrix = args.matrices == nullptr ? args.matrix : args.matrices[is_dense ? 0 : pair];

  BandArgs band = args.band;
  U32 stop = band.first_row + band.rows;
  if (args.stored_rows != nullptr) {
    const U32 stored = args.stored_rows[is_dense ? 0 : pair];
    stop = stored < stop ? stored : stop;
  }
  band.first_row += first;
  band.skipped_rows = first;
  if (matrix == nullptr || band.first_row >= stop) return {};
  band.rows = stop - band.first_row < kRowsPerWarp ? stop - band.first_row : kRowsPerWarp;
  band.codes = matrix + args.codes_offset + U64{first} * band.row_bytes;
  band.scales = matrix + args.scales_offset + U64{first} * band.row_scale_bytes;
  const U64 bytes = bytes_of(args.type);
  return {band, args.inputs + bytes * (pair / args.pairs_per_input) * band.columns,
          args.outputs + bytes * pair * args.matrix_rows, args.type};
}

// A product has three steps. Each thread makes its `sums`. Each run of kRowThreads threads folds
// those in half, across threads and not within one, until each has the totals. Then each
// `finish`es.

// Quantized rows: a thread takes every 32nd run of all the warp's rows. So it puts its own inputs
// in fixed point, in registers, and threads share nothing.
template <typename Format, bool kHasRuns = Format::kFamily == Family::kRuns>
struct WarpProduct {
  static constexpr U32 kRowThreads = kRunSums;
  static constexpr U32 kSums = kRowsPerWarp;
  using Sums = Array<float, kSums>;
  static_assert(kRowThreads == kWarpThreads);

  template <FloatType kType, U32 kAlignment, U32 kInputAlignment, U32 kRows>
  static OVERSPILL_ELEMENT Array<float, kRows> sum_runs(const WarpTask& task, U32 first_row,
                                                        U32 lane) {
    using Inputs = StoredFloats<kType, kRunValues>;
    // The compiler uses some loads before it starts others. This way they wait for memory together.
    const auto fetch = [&](U32 run) {
      if (run >= task.band.columns / kRunValues) return;
      const U64 offset = U64{run} * Format::kBytes / (Format::kValues / kRunValues);
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kRows; ++i)
        prefetch(task.band.codes_of(task.row(first_row + i)) + offset);
    };
    fetch(lane);
    Array<float, kRows> sums{};
    OVERSPILL_DO_NOT_UNROLL
    for (U32 run = lane; run < task.band.columns / kRunValues; run += kRowThreads) {
      fetch(run + kRowThreads);
      const auto inputs =
          Inputs::template load<kInputAlignment>(task.inputs + run * sizeof(Inputs));
      Array<Run<GpuLanes<kAlignment>>, kRows> runs;
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kRows; ++i) {
        runs[i] = unpack_run<Format, GpuLanes<kAlignment>>(task.band, task.row(first_row + i), run);
      }
      const FixedRun fixed = to_fixed_point<kLimbsFor<kType>, Format::kIsPaired>(inputs);
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kRows; ++i)
        add_product<Format, kLimbsFor<kType>>(runs[i], fixed, sums[i]);
    }
    return sums;
  }

  static OVERSPILL_ELEMENT Sums sums(const WarpTask& task, U32 lane) {
    constexpr U32 kAlignment = kGroupAlignment<Format>;
    return with_type(task.type, [&]<typename Type>(Type) {
      if (reinterpret_cast<U64>(task.band.codes) % kAlignment == 0 &&
          reinterpret_cast<U64>(task.inputs) % 16 == 0) {
        return sum_runs<Type::kType, kAlignment, 16, kRowsPerWarp>(task, 0, lane);
      }
      Sums sums{};
      OVERSPILL_DO_NOT_UNROLL
      for (U32 row = 0; row < kRowsPerWarp; ++row) {
        sums = {sums[1], sums[2], sums[3], sum_runs<Type::kType, 1, 1, 1>(task, row, lane)[0]};
      }
      return sums;
    });
  }

  static OVERSPILL_ELEMENT void finish(const WarpTask& task, U32 lane, const Sums& totals) {
    float total = totals[0];
    OVERSPILL_UNROLL
    for (U32 i = 1; i < kSums; ++i) total = lane == i ? totals[i] : total;
    if (lane < task.band.rows) store_sum(task.type, task.outputs, task.band.place_of(lane), total);
  }
};

// Rows of floats, or of a scaled format: eight threads share a row, and take turns along it.
template <typename Format>
struct WarpProduct<Format, false> {
  static constexpr U32 kRowThreads = kValueSums / kThreadValues;
  static constexpr U32 kSums = kThreadValues;
  using Sums = Array<float, kSums>;
  static_assert(kRowThreads * kRowsPerWarp == kWarpThreads);

  // Returns the first column that it leaves. It loads kSteps times before it waits for memory.
  template <FloatType kType, U32 kSteps>
  static OVERSPILL_ELEMENT U32 add_aligned(const WarpTask& task, const U8* row, U32 column,
                                           Sums& sums) {
    using Values = StoredFloats<Format::kType, kThreadValues>;
    using Inputs = StoredFloats<kType, kThreadValues>;
    OVERSPILL_DO_NOT_UNROLL
    for (; column + (kSteps - 1) * kValueSums < task.band.columns; column += kSteps * kValueSums) {
      Array<Values, kSteps> values;
      OVERSPILL_UNROLL
      for (U64 step = 0; step < kSteps; ++step) {
        values[step] =
            Values::template load<16>(row + (column + step * kValueSums) * Format::kBytes);
      }
      OVERSPILL_UNROLL
      for (U64 step = 0; step < kSteps; ++step) {
        const auto inputs = Inputs::template load<16>(task.inputs + (column + step * kValueSums) *
                                                                        Inputs::kValueBytes);
        OVERSPILL_UNROLL
        for (U32 i = 0; i < kSums; ++i)
          sums[i] = fused_multiply_add(values[step](i), inputs(i), sums[i]);
      }
    }
    return column;
  }

  static OVERSPILL_ELEMENT Sums sums(const WarpTask& task, U32 lane) {
    if constexpr (Format::kFamily == Family::kScaled) {
      if (is_ragged(task.band)) return ragged_sums(task, lane);
      return with_type(task.type,
                       [&]<typename Type>(Type) { return scaled_sums<Type::kType>(task, lane); });
    } else {
      return float_sums(task, lane);
    }
  }

  template <FloatType kType>
  static OVERSPILL_ELEMENT Sums scaled_sums(const WarpTask& task, U32 lane) {
    using Inputs = StoredFloats<kType, kThreadValues>;
    const U32 row = task.row(lane / kRowThreads);
    const bool is_aligned = reinterpret_cast<U64>(task.inputs) % 16 == 0;
    Sums sums{};
    OVERSPILL_DO_NOT_UNROLL
    for (U32 column = lane % kRowThreads * kThreadValues; column < task.band.columns;
         column += kValueSums) {
      const U8* at = task.inputs + U64{column} * Inputs::kValueBytes;
      // NOLINTNEXTLINE(misc-redundant-expression): it overlooks the templates' arguments.
      const auto inputs = is_aligned ? Inputs::template load<16>(at) : Inputs::template load<1>(at);
      const auto values = scaled_values<Format>(task.band, row, column);
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kSums; ++i) sums[i] = fused_multiply_add(values[i], inputs(i), sums[i]);
    }
    return sums;
  }

  static OVERSPILL_ELEMENT Sums ragged_sums(const WarpTask& task, U32 lane) {
    const U32 columns = task.band.columns;
    Sums sums{};
    OVERSPILL_DO_NOT_UNROLL
    for (U32 column = lane % kRowThreads * kThreadValues; column < columns; column += kValueSums) {
      const auto values = ragged_values<Format>(task.band, task.row(lane / kRowThreads), column);
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kSums; ++i) {
        if (column + i >= columns) continue;
        sums[i] =
            fused_multiply_add(values[i], load_float(task.type, task.inputs, column + i), sums[i]);
      }
    }
    return sums;
  }

  static OVERSPILL_ELEMENT Sums float_sums(const WarpTask& task, U32 lane) {
    const U8* row = task.band.codes_of(task.row(lane / kRowThreads));
    const U32 columns = task.band.columns;
    U32 column = lane % kRowThreads * kThreadValues;
    Sums sums{};
    if (columns % kThreadValues == 0 &&
        (reinterpret_cast<U64>(row) | reinterpret_cast<U64>(task.inputs)) % 16 == 0) {
      with_type(task.type, [&]<typename Type>(Type) {
        column = add_aligned<Type::kType, 16 / Format::kBytes>(task, row, column, sums);
        column = add_aligned<Type::kType, 4>(task, row, column, sums);
        column = add_aligned<Type::kType, 1>(task, row, column, sums);
      });
    }
    OVERSPILL_DO_NOT_UNROLL
    for (; column < columns; column += kValueSums) {
      OVERSPILL_UNROLL
      for (U32 i = 0; i < kSums; ++i) {
        if (column + i >= columns) continue;
        sums[i] = fused_multiply_add(load_float(Format::kType, row, column + i),
                                     load_float(task.type, task.inputs, column + i), sums[i]);
      }
    }
    return sums;
  }

  static OVERSPILL_ELEMENT void finish(const WarpTask& task, U32 lane, Sums totals) {
    const U32 row = lane / kRowThreads;
    if (lane % kRowThreads != 0 || row >= task.band.rows) return;
    store_sum(task.type, task.outputs, task.band.place_of(row), folded(totals));
  }
};

}  // namespace overspill::element
