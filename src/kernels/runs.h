#pragma once

// The product of a run of quantized values with 32 inputs, on any lanes. The inputs are in fixed
// point, so that it is a sum of integers: exact, in whatever order a processor takes it.

#include "formats/floats.h"
#include "formats/format.h"

namespace overspill::element {

// 16 stored bytes, as four words in each lane.
template <typename Words>
struct PieceOf {
  Array<Words, 4> words;

  OVERSPILL_ELEMENT PieceOf map(const auto& change) const {
    return {{change(words[0]), change(words[1]), change(words[2]), change(words[3])}};
  }
  OVERSPILL_ELEMENT PieceOf operator>>(U32 bits) const {
    return map([bits](Words word) { return word >> bits; });
  }
  OVERSPILL_ELEMENT PieceOf operator<<(U32 bits) const {
    return map([bits](Words word) { return word << bits; });
  }
  OVERSPILL_ELEMENT PieceOf operator&(U32 mask) const {
    return map([mask](Words word) { return word & mask; });
  }
  OVERSPILL_ELEMENT PieceOf operator^(U32 mask) const {
    return map([mask](Words word) { return word ^ mask; });
  }
  OVERSPILL_ELEMENT PieceOf operator|(const PieceOf& other) const {
    const auto& with = other.words;
    return {{words[0] | with[0], words[1] | with[1], words[2] | with[2], words[3] | with[3]}};
  }
};

// An input is an integer times `unit`, and the integer is two or three signed bytes, its limbs.
// Sums are signed too, but kept in words so that they may wrap on the way to a result that fits.
struct alignas(64) FixedRun {
  float unit;   // NaN if an input is not finite.
  float total;  // Of the inputs.
  Array<float, 2> half_totals;
  Array<U32, 2> half_sums;
  U32 third_limb_sum;
  Array<Array<U32, kRunValues / 4>, 3> limbs;  // The lowest first, and four inputs to a word.
};

// An input is off by at most 2^-22 of its run's largest with three limbs, and 2^-15 with two.
// The second is enough only for bf16, whose own rounding of that largest input is far coarser.
template <FloatType kType>
// NOLINTNEXTLINE(modernize-avoid-c-style-cast): it takes the template's argument for a cast.
inline constexpr U32 kLimbsFor = kType == FloatType::kBFloat16 ? 2 : 3;

// One byte of each of four words.
OVERSPILL_ELEMENT U32 bytes_at(U32 byte, U32 first, U32 second, U32 third, U32 fourth) {
#ifdef __CUDACC__
  const U32 pair = byte < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(first, second, pair), __byte_perm(third, fourth, pair),
                     byte % 2 == 0 ? 0x5410 : 0x7632);
#else
  const auto of = [byte](U32 word) { return word >> 8 * byte & 0xffU; };
  return of(first) | of(second) << 8 | of(third) << 16 | of(fourth) << 24;
#endif
}

// `input(i)` gives the run's inputs in order. See Quantized for kIsPaired.
template <U32 kLimbs, bool kIsPaired>
OVERSPILL_ELEMENT FixedRun to_fixed_point(const auto& input) {
  constexpr U32 kBits = kLimbs == 3 ? 22 : 15;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr U32 kLimbBias = 0x808080;

  U32 largest = 0;
  OVERSPILL_VECTORIZE
  for (U32 i = 0; i < kRunValues; ++i) {
    const U32 magnitude = bits_of(input(i)) & 0x7fffffffU;
    largest = magnitude > largest ? magnitude : largest;
  }
  // Two signed limbs stop short of 2^15, hence the margin. The floor keeps the unit normal.
  const U32 level = (largest + 0x20000U) >> 23;
  const U32 exponent = level > kBits ? level : kBits;
  const float per_unit = float_of((253 + kBits - exponent) << 23);

  Array<U32, kRunValues> biased;
  OVERSPILL_VECTORIZE
  for (U32 i = 0; i < kRunValues; ++i) {
    const float value = input(kIsPaired ? i % 16 * 2 + i / 16 : i);
    biased[i] = bits_of(value * per_unit + kRounder) - bits_of(kRounder) + kLimbBias;
  }
  FixedRun fixed{};
  OVERSPILL_VECTORIZE
  for (U32 i = 0; i < kRunValues / 2; ++i) {
    fixed.half_sums[0] += biased[i] - kLimbBias;
    fixed.half_sums[1] += biased[16 + i] - kLimbBias;
    fixed.third_limb_sum += (biased[i] >> 16) + (biased[16 + i] >> 16) - 2 * 0x80;
  }
  OVERSPILL_UNROLL
  for (U32 limb = 0; limb < kLimbs; ++limb) {
    OVERSPILL_VECTORIZE
    for (U64 i = 0; i < kRunValues / 4; ++i) {
      const U32* four = &biased[4 * i];
      fixed.limbs[limb][i] = bytes_at(limb, four[0], four[1], four[2], four[3]) ^ 0x80808080U;
    }
  }
  fixed.unit = float_of(largest < 0x7f800000U ? (exponent + 1 - kBits) << 23 : 0x7fc00000U);
  const auto total = [&](U32 sum) {
    return static_cast<float>(static_cast<int>(sum)) * fixed.unit;
  };
  fixed.total = total(fixed.half_sums[0] + fixed.half_sums[1]);
  fixed.half_totals = {total(fixed.half_sums[0]), total(fixed.half_sums[1])};
  return fixed;
}

// Two products of such codes with limbs could overflow 16 bits.
template <typename Format>
inline constexpr bool kHasWideCodes = Format::kLargestCode > 127;

// The sum of `code * integer` over `kHalves` halves of a run, from half `first` on. It comes in two
// parts, of which the second counts 2^16 times.
template <typename Format, U32 kLimbs, U32 kHalves, typename Lanes>
OVERSPILL_ELEMENT auto parts_of_sum(const Run<Lanes>& run, const FixedRun& inputs, U32 first) {
  Array<typename Lanes::template Dot<Format::kLargestCode>, kLimbs> dots{};
  OVERSPILL_UNROLL
  for (U32 i = 0; i < 4 * kHalves; ++i) {
    OVERSPILL_UNROLL
    for (U32 limb = 0; limb < kLimbs; ++limb) {
      dots[limb].add(run.codes[first + i / 4].words[i % 4], inputs.limbs[limb][4 * first + i]);
    }
  }
  const auto low = dots[0].total() + dots[1].total(256);
  Array<decltype(dots[0].total()), 2> parts{low};
  if constexpr (kLimbs == 3) parts[1] = dots[2].total();
  return parts;
}

// The same of `(code - kZero) * integer`, as a float.
template <typename Format, U32 kLimbs, U32 kHalves, typename Lanes>
OVERSPILL_ELEMENT auto sum_of_halves(const Run<Lanes>& run, const FixedRun& inputs, U32 first) {
  const auto parts = [&] {
    if constexpr (kHasWideCodes<Format> && Lanes::kMultipliesShorts) {
      static_assert(kHalves == 2);
      return Lanes::template parts_by_shorts<kLimbs>(run.codes, inputs);
    } else {
      return parts_of_sum<Format, kLimbs, kHalves>(run, inputs, first);
    }
  }();
  const U32 integers = inputs.half_sums[first] + (kHalves == 2 ? inputs.half_sums[1] : 0);
  const auto low = parts[0] - Format::kZero * integers;
  constexpr U32 kFarthest = 2 * Format::kZero > Format::kLargestCode
                                ? Format::kZero
                                : Format::kLargestCode - Format::kZero;
  if constexpr (kLimbs == 2) {
    return Lanes::floats(low);
  } else if constexpr (16 * kHalves * kFarthest <= 1U << (31 - 22)) {
    return Lanes::floats(low + (parts[1] << 16));
  } else {  // The whole may not fit in a word.
    static_assert(kHalves == 2);
    const U32 high_zeros = Format::kZero * inputs.third_limb_sum;
    if constexpr (kHasWideCodes<Format>) {
      // Lanes part it in different ways. After the carry, only the last addition rounds.
      constexpr U32 kBias = 1U << 14;  // Which keeps the low part positive.
      const auto rest = low + ((high_zeros + kBias) << 16);
      return Lanes::floats(parts[1] + (rest >> 16) - (high_zeros + kBias)) * 0x1p16F +
             Lanes::floats(rest & 0xffffU);
    } else {
      return Lanes::floats(parts[1] - high_zeros) * 0x1p16F +
             Lanes::floats(low + (high_zeros << 16));
    }
  }
}

template <typename Format, U32 kLimbs, typename Lanes>
OVERSPILL_ELEMENT void add_product(const Run<Lanes>& run, const FixedRun& inputs,
                                   typename Lanes::Floats& sum) {
  constexpr U32 kHalves = Format::kHasTwoScales ? 1 : 2;
  OVERSPILL_UNROLL
  for (U32 half = 0; half < 2; half += kHalves) {
    const auto units = sum_of_halves<Format, kLimbs, kHalves>(run, inputs, half);
    sum = Lanes::multiply_add(units * inputs.unit, run.scales[half], sum);
    if constexpr (Format::kHasMinimum) {
      const float total = kHalves == 2 ? inputs.total : inputs.half_totals[half];
      sum = Lanes::multiply_add(-run.minimums[half], Lanes::spread(total), sum);
    }
  }
}

// Decodes codes that are one to a word.
template <typename Format, typename Floats, typename Words>
OVERSPILL_ELEMENT Floats value_of(Words code, Floats as_floats, float scale, float minimum) {
  Floats value = as_floats;
  if constexpr (Format::kZero != 0) value -= static_cast<float>(Format::kZero);
  if constexpr (Format::kNegativeZero != 0)
    value = code == Format::kNegativeZero ? -Floats{} : value;
  return Format::kHasMinimum ? value * scale - minimum : value * scale;
}

}  // namespace overspill::element
