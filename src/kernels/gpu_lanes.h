#pragma once

// What one GPU thread does with encoded rows. It uses nothing of CUDA's, so tests can run it too.

#include "kernels/element.h"
#include "kernels/rows.h"

namespace overspill::element {

// kStep threads share a row, and each takes every kStep-th value.
struct GpuLanes {
  static constexpr U32 kStep = 16;
  using Floats = float;
  U32 lane;

  // ---- Loads, of kStep consecutive values at any alignment

  OVERSPILL_ELEMENT U32 bytes(const U8* at) const { return at[lane]; }
  // Two to a byte, the low one first. Bits above the nibble may be set.
  OVERSPILL_ELEMENT U32 nibbles(const U8* at) const { return at[lane / 2] >> (lane % 2 * 4); }
  OVERSPILL_ELEMENT float signed_bytes(const U8* at) const {
    return static_cast<signed char>(at[lane]);
  }
  OVERSPILL_ELEMENT float singles(const U8* at) const {
    return float_of(load_u32(at + U64{4} * lane));
  }
  OVERSPILL_ELEMENT float halves(const U8* at) const { return half(at + U64{2} * lane); }
  OVERSPILL_ELEMENT float bfloats(const U8* at) const {
    return BFloat16::widen(load_u16(at + U64{2} * lane));
  }

  // Of kPackedStep consecutive bytes, up to four in each integer.
  static constexpr U32 kPackedStep = kStep;
  OVERSPILL_ELEMENT U32 packed_bytes(const U8* at) const { return at[lane]; }

  // Is set from packed bytes, each less `bias`, and read as floats.
  template <U32 kCount>
  struct SignedBytes {
    int own[kCount / kStep];  // NOLINT(modernize-avoid-c-arrays): see base/portable.h.
    OVERSPILL_ELEMENT void set(U32 at, U32 packed, U8 bias) {
      own[at / kStep] = static_cast<int>(packed & 0xffU) - bias;
    }
    OVERSPILL_ELEMENT float operator[](U32 at) const {
      const int value = own[at / kStep];
      return static_cast<float>(value);
    }
  };

  // ---- Arithmetic

  // Of integers that are read as signed.
  static OVERSPILL_ELEMENT float floats(U32 integers) {
    return static_cast<float>(static_cast<int>(integers));
  }
  static OVERSPILL_ELEMENT float multiply_add(float a, float b, float c) {
    return fused_multiply_add(a, b, c);
  }
  // The product must need no rounding, so that fusing the two operations changes no bit.
  static OVERSPILL_ELEMENT float exact_product_less(float values, float factor, float less) {
    return values * factor - less;
  }
  // A function of the low nibble, which some lanes tabulate: `map` if they can, and `cheap_map`
  // only if a lookup is one instruction.
  static OVERSPILL_ELEMENT auto map(auto function) {
    return [function](U32 codes) { return function(codes & 15U); };
  }
  static OVERSPILL_ELEMENT auto cheap_map(auto function) { return map(function); }

  // ---- What all lanes have in common

  static OVERSPILL_ELEMENT float half(const U8* at) { return Float16::widen(load_u16(at)); }
  // Eight signed bytes, each times `factor`.
  struct Scaled {
    U64 bytes;
    float factor;
    OVERSPILL_ELEMENT void set(U64 to_bytes, float to_factor) { *this = {to_bytes, to_factor}; }
    OVERSPILL_ELEMENT float operator[](U32 i) const {
      return static_cast<float>(static_cast<signed char>(bytes >> 8 * i)) * factor;
    }
  };
  // A hint that what a format has unpacked is best read from memory.
  static OVERSPILL_ELEMENT void keep(auto& /*unpacked*/) {}
  // Starts to fetch what lies some way past these bytes.
  static OVERSPILL_ELEMENT void look_ahead(const U8* /*at*/, U32 /*bytes*/) {}
};

// In DType's order.
enum class VectorType : U8 { kFloat32, kBFloat16, kFloat16 };

struct RowArgs {
  BandArgs band;
  const void* inputs;  // For products: `vectors` of them, end to end.
  void* outputs;
  U32 vectors;
  U32 matrix_rows;
  VectorType type;  // Of the inputs and outputs.

  [[nodiscard]] OVERSPILL_ELEMENT float input(U64 i) const {
    if (type == VectorType::kFloat32) return static_cast<const float*>(inputs)[i];
    const U16 bits = static_cast<const U16*>(inputs)[i];
    return type == VectorType::kBFloat16 ? BFloat16::widen(bits) : Float16::widen(bits);
  }
  OVERSPILL_ELEMENT void output(U64 i, float value) const {
    if (type == VectorType::kFloat32) {
      static_cast<float*>(outputs)[i] = value;
    } else {
      static_cast<U16*>(outputs)[i] =
          type == VectorType::kBFloat16 ? BFloat16::narrow(value) : Float16::narrow(value);
    }
  }
};

// See PairProducts and DenseProducts. The band's addresses are set by `for_pair`.
struct ProductArgs {
  RowArgs rows;
  const U8* const* matrices;  // Null if all pairs have `matrix`.
  const U8* matrix;
  const U32* stored_rows;
  U64 codes_offset;
  U64 scales_offset;
  U32 pairs_per_input;

  // With no rows if the pair is skipped.
  [[nodiscard]] OVERSPILL_ELEMENT RowArgs for_pair(U32 pair) const {
    RowArgs own = rows;
    BandArgs& band = own.band;
    const U8* start = matrices != nullptr ? matrices[pair] : matrix;
    const U32 stop = start == nullptr ? 0 : stored_rows != nullptr ? *stored_rows : ~0U;
    if (stop < band.first_row + band.rows) {
      band.rows = stop > band.first_row ? stop - band.first_row : 0;
    }
    if (band.rows == 0) return own;
    band.codes = start + codes_offset;
    band.scales = start + scales_offset;
    return own;
  }
};

template <typename Format>
OVERSPILL_ELEMENT void decode_lane(const RowArgs& args, U32 row, U32 lane) {
  const BandArgs& band = args.band;
  const U64 start = U64{band.place_of(row)} * band.columns;
  U32 column = lane;
  const auto store = [&](float value) {
    if (!Format::kIsRagged || column < band.columns) args.output(start + column, value);
    column += GpuLanes::kStep;
  };
  for_each_value<Format>(GpuLanes{lane}, band.codes_of(row), band.scales_of(row), band.columns,
                         store);
}

// Its own running sums, folded. The row's threads fold the rest between them.
template <typename Format>
OVERSPILL_ELEMENT float multiply_lane(const RowArgs& args, U32 row, U32 vector, U32 lane) {
  const BandArgs& band = args.band;
  const U64 start = U64{vector} * band.columns;
  U32 column = lane;
  Sums<GpuLanes> sums;
  const auto add = [&](float value) {
    sums.add_product(value,
                     !Format::kIsRagged || column < band.columns ? args.input(start + column) : 0);
    column += GpuLanes::kStep;
  };
  for_each_value<Format>(GpuLanes{lane}, band.codes_of(row), band.scales_of(row), band.columns,
                         add);
  return sums.folded();
}

}  // namespace overspill::element
