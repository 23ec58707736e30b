#pragma once

// Decoding one stored row, or multiplying by it, with any lanes. NVRTC compiles it too.

#include "formats/formats.h"

namespace overspill::element {

// A product is summed in this many running sums, by position, and these are then folded in half
// until one is left. So AVX2, AVX-512 and the GPU give the same bits. The baseline rounds each
// term too, since it has no fused multiply-add.
inline constexpr U32 kSums = 64;

// `kCount` vectors of running sums, which take turns. Unlike an array, they stay in registers.
template <typename Lanes, U32 kCount = kSums / Lanes::kStep>
struct Sums {
  Sums<Lanes, kCount / 2> next;
  Sums<Lanes, kCount / 2> other;

  OVERSPILL_ELEMENT void add_product(typename Lanes::Floats a, typename Lanes::Floats b) {
    next.add_product(a, b);
    next.swap(other);
  }
  OVERSPILL_ELEMENT void swap(Sums& with) noexcept {
    next.swap(with.next);
    other.swap(with.other);
  }
  [[nodiscard]] OVERSPILL_ELEMENT auto folded() const { return next.folded() + other.folded(); }
};

template <typename Lanes>
struct Sums<Lanes, 1> {
  typename Lanes::Floats sum{};

  OVERSPILL_ELEMENT void add_product(typename Lanes::Floats a, typename Lanes::Floats b) {
    sum = Lanes::multiply_add(a, b, sum);
  }
  OVERSPILL_ELEMENT void swap(Sums& with) noexcept {
    const auto own = sum;
    sum = with.sum;
    with.sum = own;
  }
  [[nodiscard]] OVERSPILL_ELEMENT auto folded() const { return sum; }
};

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

// Gives `emit` a row's values in order. A ragged row is filled up with zeros, to a multiple of
// kSums.
template <typename Format, typename Lanes, typename Emit>
OVERSPILL_ELEMENT void for_each_value(const Lanes& lanes, const U8* codes, const U8* scales,
                                      U32 columns, const Emit& emit) {
  using Unpacked = typename Format::template Unpacked<Lanes>;
  const U32 groups = columns / Format::kValues;
  const auto unpack = [&](U64 ahead, Unpacked& to) {
    Format::unpack(lanes, codes + ahead * Format::kBytes, scales + ahead * Format::kScaleBytes, to);
    Lanes::keep(to);
  };
  if (groups == 0 && !Format::kIsRagged) return;
  Unpacked even;
  Unpacked odd;
  unpack(0, even);
  U32 left = groups;
  for (; left >= 2; left -= 2) {
    Lanes::look_ahead(codes, 2 * Format::kBytes);
    unpack(1, odd);
    Format::decode(lanes, codes, even, emit);
    if (left > 2) unpack(2, even);
    Format::decode(lanes, codes + Format::kBytes, odd, emit);
    codes += 2 * Format::kBytes;
    scales += 2 * Format::kScaleBytes;
  }
  if constexpr (Format::kIsRagged) {
    static_assert(2 * Format::kValues == kSums);
    const U32 bytes = columns % kSums * (Format::kBytes / Format::kValues);
    if (bytes == 0) return;
    U8 last[2 * Format::kBytes] = {};  // NOLINT(modernize-avoid-c-arrays): see base/portable.h.
    for (U32 i = 0; i < bytes; ++i) last[i] = codes[i];
    Format::decode(lanes, last, even, emit);
    Format::decode(lanes, last + Format::kBytes, even, emit);
  } else if (left > 0) {
    Format::decode(lanes, codes, even, emit);
  }
}

}  // namespace overspill::element
