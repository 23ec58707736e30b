#pragma once

// The lanes of gpu_lanes.h for a CPU: one kind for products, and one for decoding.

#include "kernels/cpu_vectors.h"
#include "kernels/runs.h"

namespace overspill::OVERSPILL_TARGET {

#ifdef __AVX2__
// Joins the two lower limbs into shorts: those of the even inputs, and then those of the odd ones.
OVERSPILL_ELEMENT void as_shorts(element::FixedRun& inputs) {
  using Bytes = Vector<signed char, element::kRunValues>;
  using Signed = Vector<short, element::kRunValues / 2>;
  using Unsigned = Vector<U16, element::kRunValues / 2>;
  auto [low, middle, high] = load<Array<Bytes, 3>>(&inputs.limbs).values;
  const Array<Unsigned, 3> joined{
      (as<Unsigned>(middle) << 8) + as<Unsigned>(as<Signed>(as<Unsigned>(low) << 8) >> 8),
      (as<Unsigned>(middle) & 0xff00) + as<Unsigned>(as<Signed>(low) >> 8),
      // A short that has wrapped borrows from the third.
      as<Unsigned>(high + ((middle == -128) & (low < 0)))};
  __builtin_memcpy(&inputs.limbs, &joined, sizeof(joined));
}
#endif

// A group of each of kWidth rows. Scales are then vectors, inputs are the same in every lane, and
// no sum crosses lanes. The compiler loads a piece once, however many runs and fields share it.
template <U32 kGroupBytes>
struct TileLanes {
  using Floats = OVERSPILL_TARGET::Floats;
  using Piece = element::PieceOf<Words>;
  static constexpr bool kDecodes = false;
  // Wide codes, by inputs that have been through `as_shorts`. AVX-512 has room for their sums.
  static constexpr bool kMultipliesShorts = kWidth == 8;

  const U8* codes;
  const U64* offsets;  // Of each lane's row.
  const U8* scales;
  const U64* scale_offsets;

  [[nodiscard]] OVERSPILL_ELEMENT Piece piece(U32 at) const {
    return {load_transposed(codes + at, offsets)};
  }
  // The bytes from `at` to the end of the word that holds them.
  [[nodiscard]] OVERSPILL_ELEMENT Words word(U32 at) const {
    const U32 start = at / 16 * 16 + 16 <= kGroupBytes ? at / 16 * 16 : kGroupBytes - 16;
    return piece(start).words[(at - start) / 4] >> (at - start) % 4 * 8;
  }
  [[nodiscard]] OVERSPILL_ELEMENT Words byte(U32 at) const { return word(at) & 0xffU; }
  [[nodiscard]] OVERSPILL_ELEMENT Words signed_byte(U32 at) const {
    return as<Words>(as<Integers>(word(at / 4 * 4) << (24 - at % 4 * 8)) >> 24);
  }
  [[nodiscard]] OVERSPILL_ELEMENT Words two_bytes(U32 at) const { return word(at) & 0xffffU; }
  [[nodiscard]] OVERSPILL_ELEMENT Floats half(U32 at) const {
    // Such a group's codes are one piece, and its scale alone would need a second transposed.
    if constexpr (kWidth == 8 && kGroupBytes == 18) {
      Vector<U16, kWidth> halves{};
      OVERSPILL_UNROLL
      for (U32 lane = 0; lane < kWidth; ++lane)
        halves[lane] = load<U16>(codes + at + offsets[lane]);
      return load_halves(as<const U8*>(&halves));
    } else {
      return widen_halves(two_bytes(at));
    }
  }
  [[nodiscard]] OVERSPILL_ELEMENT Words scale_byte() const {
    Array<U8, kWidth> bytes;
    for (U32 lane = 0; lane < kWidth; ++lane) bytes[lane] = scales[scale_offsets[lane]];
    return load_bytes(&bytes[0]);
  }

  static OVERSPILL_ELEMENT Floats floats(Words words) { return to_floats(words); }
  static OVERSPILL_ELEMENT Floats from_bits(Words words) { return as<Floats>(words); }
  static OVERSPILL_ELEMENT Floats spread(float value) { return value - Floats{}; }
  static OVERSPILL_ELEMENT Floats multiply_add(Floats a, Floats b, Floats c) {
    return OVERSPILL_TARGET::multiply_add(a, b, c);
  }
  static OVERSPILL_ELEMENT Piece moved(const Piece& piece, U32 from, U32 to) {
    return from < to ? piece << (to - from) : piece >> (from - to);
  }
  static OVERSPILL_ELEMENT Array<Piece, 2> look_up(const Piece& nibbles, U64 first, U64 last) {
    const auto low = [=](Words words) { return look_up_bytes(words & 0x0f0f0f0fU, first, last); };
    return {nibbles.map(low), (nibbles >> 4).map(low)};
  }

#ifdef __AVX2__
  // As element::parts_of_sum. A third limb is at most 64, so two of its products fit in 16 bits.
  template <U32 kLimbs>
  static OVERSPILL_ELEMENT Array<Words, 2> parts_by_shorts(const Array<Piece, 2>& codes,
                                                           const element::FixedRun& inputs) {
    Words low{};
    Words high{};
    OVERSPILL_UNROLL
    for (U32 i = 0; i < element::kRunValues / 4; ++i) {
      const Words bytes = codes[i / 4].words[i % 4];
      const auto odd = as<Words>(as<Vector<U16, 2 * kWidth>>(bytes) >> 8);
      low += short_products(bytes & 0x00ff00ffU, inputs.limbs[0][i]) +
             short_products(odd, inputs.limbs[1][i]);
      asm("" : "+v"(low));  // See add_byte_products.
      if constexpr (kLimbs == 3) {
        high += add_shorts(add_byte_products(Shorts{}, bytes, inputs.limbs[2][i]), 1);
        asm("" : "+v"(high));
      }
    }
    return {low, high};
  }
#endif

#ifdef __AVX512F__
  template <U32 kLargestCode>
  struct Dot {
    Bits sum;
    OVERSPILL_ELEMENT void add(Words bytes, U32 factors) {
      sum = _mm512_dpbusd_epi32(sum, as<Bits>(bytes), as<Bits>(Words{} + factors));
    }
    [[nodiscard]] OVERSPILL_ELEMENT Words total(U32 times = 1) const {
      return as<Words>(sum) * times;
    }
  };
#else
  // Sums stay in 16 bits for as long as they must fit. The counting is done by the compiler.
  template <U32 kLargestCode>
  struct Dot {
    static constexpr bool kSplits = kLargestCode > 127;  // Into nibbles.
    static constexpr U32 kMostSteps = 32767 / (2 * 128 * (kSplits ? 15 : kLargestCode));
    Words sum;
    Shorts low;
    Shorts high;
    U32 steps;

    OVERSPILL_ELEMENT void add(Words bytes, U32 factors) {
      if (steps == kMostSteps) *this = {total(), Shorts{}, Shorts{}, 0};
      ++steps;
      low = add_byte_products(low, kSplits ? bytes & 0x0f0f0f0fU : bytes, factors);
      if constexpr (kSplits) high = add_byte_products(high, bytes >> 4 & 0x0f0f0f0fU, factors);
    }
    [[nodiscard]] OVERSPILL_ELEMENT Words total(U32 times = 1) const {
      return sum * times + add_shorts(low, times) +
             (kSplits ? add_shorts(high, 16 * times) : Words{});
    }
  };
#endif
};

// A group of one row, whose values then lie side by side.
struct RowLanes {
  using Floats = float;
  using Piece = Vector<U32, 4>;
  static constexpr bool kDecodes = true;

  const U8* codes;
  const U8* scales;

  [[nodiscard]] OVERSPILL_ELEMENT Piece piece(U32 at) const { return load<Piece>(codes + at); }
  [[nodiscard]] OVERSPILL_ELEMENT U32 word(U32 at) const { return load<U32>(codes + at); }
  [[nodiscard]] OVERSPILL_ELEMENT U32 byte(U32 at) const { return codes[at]; }
  [[nodiscard]] OVERSPILL_ELEMENT U32 signed_byte(U32 at) const { return (byte(at) ^ 128U) - 128U; }
  [[nodiscard]] OVERSPILL_ELEMENT U32 two_bytes(U32 at) const { return load<U16>(codes + at); }
  [[nodiscard]] OVERSPILL_ELEMENT float half(U32 at) const { return load_half(codes + at); }
  [[nodiscard]] OVERSPILL_ELEMENT U32 scale_byte() const { return *scales; }

  static OVERSPILL_ELEMENT float floats(U32 word) {
    return static_cast<float>(static_cast<int>(word));
  }
  static OVERSPILL_ELEMENT float from_bits(U32 word) { return element::float_of(word); }
  static OVERSPILL_ELEMENT Piece moved(Piece piece, U32 from, U32 to) {
    return from < to ? piece << (to - from) : piece >> (from - to);
  }
  static OVERSPILL_ELEMENT Array<Piece, 2> look_up(Piece nibbles, U64 first, U64 last) {
    const auto low = [=](Piece piece) {
#ifdef __AVX2__
      return as<Piece>(
          _mm_shuffle_epi8(_mm_set_epi64x(last, first), as<__m128i>(piece & 0x0f0f0f0fU)));
#else
      return look_up_bytes(piece & 0x0f0f0f0fU, first, last);
#endif
    };
    return {low(nibbles), low(nibbles >> 4)};
  }
};

}  // namespace overspill::OVERSPILL_TARGET
