#pragma once

// The values of a scaled format on a CPU. Each class here is made from a block's factor, and
// decodes kStep of its codes at a time.

#include "kernels/cpu_vectors.h"
#include "kernels/scaled_rows.h"

namespace overspill::OVERSPILL_TARGET {

struct ScaleLoads {
  static OVERSPILL_ELEMENT float widen(U16 half) { return load_half(as<const U8*>(&half)); }
  static OVERSPILL_ELEMENT float number(FloatType type, const U8* numbers, U64 index) {
    if (type == FloatType::kFloat32) return load<float>(numbers + 4 * index);
    const U16 bits = load<U16>(numbers + 2 * index);
    return type == FloatType::kBFloat16 ? element::BFloat16::widen(bits) : widen(bits);
  }
};

// Rounding to bf16 by addition would carry some NaNs into a zero.
template <FloatType kType>
OVERSPILL_ELEMENT float roundable(float scale) {
  if (kType == FloatType::kBFloat16 && scale != scale) [[unlikely]] {
    asm("");  // Or GCC selects, through an integer register, and every block waits for that.
    return __builtin_nanf("");
  }
  return scale;
}

// Each word's high half is the nearest bf16.
OVERSPILL_ELEMENT Words with_bf16_on_top(Floats values) {
  return as<Words>(values) + 0x7fffU + (as<Words>(values) >> 16 & 1U);
}

template <FloatType kType>
OVERSPILL_ELEMENT Floats rounded(Floats values) {
  if constexpr (kType == FloatType::kFloat32) {
    return values;
  } else if constexpr (kType == FloatType::kBFloat16) {
    return as<Floats>(with_bf16_on_top(values) & 0xffff0000U);
  } else {
#ifdef __AVX2__
    return OVERSPILL_WIDE(cvtph_ps)(OVERSPILL_WIDE(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT));
#else
    for (U32 i = 0; i < kWidth; ++i)
      values[i] = element::Float16::widen(element::Float16::narrow(values[i]));
    return values;
#endif
  }
}

// The lanes' numbers, each put through `function`.
template <typename Lanes>
OVERSPILL_ELEMENT Lanes tabulated(const auto& function) {
  Lanes lanes{};
  OVERSPILL_UNROLL
  for (U32 i = 0; i < sizeof(lanes) / sizeof(lanes[0]); ++i) lanes[i] = function(i);
  return lanes;
}

// A table of the 16 values that a nibble can stand for.
template <typename Format, FloatType kRounding>
class NibbleValues {
 public:
  static constexpr U32 kStep = 16;

  NibbleValues() = default;
  OVERSPILL_ELEMENT explicit NibbleValues(element::Factor factor) {
    OVERSPILL_UNROLL
    for (U32 part = 0; part < kParts; ++part) {
      const auto levels =
          tabulated<Floats>([=](U32 i) { return Format::level(part * kWidth + i); });
      table_[part] =
          rounded<kRounding>((levels - factor.zero) * roundable<kRounding>(factor.scale));
    }
    // Flipping a whole nibble then leaves only its sign flipped.
    if constexpr (kFlipsSigns)
      table_[0] =
          as<Floats>(as<Words>(table_[0]) ^ tabulated<Words>([](U32 i) { return i << 28; }));
  }

  [[nodiscard]] OVERSPILL_ELEMENT Array<Floats, kStep / kWidth> decode(const U8* codes) const {
    Array<Floats, kStep / kWidth> values;
    OVERSPILL_UNROLL
    for (U64 i = 0; i < kStep / kWidth; ++i) values[i] = look_up(codes + i * kWidth / 2);
    return values;
  }

 private:
  static constexpr bool kFlipsSigns = Format::kHasSignBit && kWidth == 8;
  static constexpr U32 kParts = kFlipsSigns ? 1 : 16 / kWidth;

  [[nodiscard]] OVERSPILL_ELEMENT Floats look_up(const U8* codes) const {
    const auto shifts = tabulated<Words>([](U32 i) { return i % 8 * 4 ^ Format::kEarlierNibble; });
#if defined(__AVX512F__)
    const auto words = _mm512_inserti32x8(_mm512_set1_epi32(load<int>(codes)),
                                          _mm256_set1_epi32(load<int>(codes + 4)), 1);
    return _mm512_permutexvar_ps(as<Bits>(as<Words>(words) >> shifts), table_[0]);
#elif defined(__AVX2__)
    const Words picks = (Words{} + load<U32>(codes)) >> shifts;
    const Floats early = _mm256_permutevar8x32_ps(table_[0], as<Bits>(picks));
    if constexpr (kFlipsSigns) {
      return as<Floats>(as<Words>(early) ^ picks << 28);
    } else {
      const Floats late = _mm256_permutevar8x32_ps(table_[1], as<Bits>(picks));
      return _mm256_blendv_ps(early, late, as<Floats>(picks << 28));
    }
#else
    return tabulated<Floats>([&](U32 i) {
      const U64 code = load<U16>(codes) >> shifts[i] & 15U;
      return load<float>(as<const U8*>(&table_) + sizeof(float) * code);
    });
#endif
  }

  Array<Floats, kParts> table_;
};

#if defined(__AVX2__) && !defined(__AVX512F__)
#define OVERSPILL_HAS_BYTE_TABLES

// The same in bf16, as a table of low bytes and one of high bytes. AVX2 looks up 32 bytes faster
// than it does 8 floats.
template <typename Format>
class NibbleBytes {
 public:
  static constexpr U32 kStep = 32;

  OVERSPILL_ELEMENT explicit NibbleBytes(element::Factor factor) {
    const auto every_other = [&](U32 first) {
      const auto levels = tabulated<Floats>([=](U32 i) { return Format::level(2 * i + first); });
      const float scale = roundable<FloatType::kBFloat16>(factor.scale);
      return with_bf16_on_top((levels - factor.zero) * scale);
    };
    const Bits table =
        _mm256_blend_epi16(as<Bits>(every_other(0) >> 16), as<Bits>(every_other(1)), 0xaa);
    const Bits sorted = shuffled(table, [](U32 i) { return i % 8 * 2 + i / 8 % 2; });
    low_ = _mm256_permute4x64_epi64(sorted, 0x88);
    high_ = _mm256_permute4x64_epi64(sorted, 0xdd);
  }

  [[nodiscard]] OVERSPILL_ELEMENT Array<Floats, 4> decode(const U8* codes) const {
    // Each nibble goes to the byte from which the last steps take it to its own lane.
    const Bits bytes = shuffled(_mm256_broadcastsi128_si256(load<__m128i>(codes)), [](U32 i) {
      return (i % 16 / 8 * 16 + i % 2 * 8 + i / 16 * 4 + i % 8 / 2) / 2;
    });
    constexpr int kHighNibbles = Format::kEarlierNibble == 0 ? 0xaa : 0x55;
    const Bits picks = as<Bits>(
        as<Words>(_mm256_blend_epi16(bytes, as<Bits>(as<Words>(bytes) >> 4), kHighNibbles)) &
        0x0f0f0f0fU);
    const Bits low = _mm256_shuffle_epi8(low_, picks);
    const Bits high = _mm256_shuffle_epi8(high_, picks);
    const auto early = as<Words>(_mm256_unpacklo_epi8(low, high));
    const auto late = as<Words>(_mm256_unpackhi_epi8(low, high));
    return {as<Floats>(early << 16), as<Floats>(early & 0xffff0000U), as<Floats>(late << 16),
            as<Floats>(late & 0xffff0000U)};
  }

 private:
  static OVERSPILL_ELEMENT Bits shuffled(Bits bytes, const auto& source) {
    return _mm256_shuffle_epi8(bytes, as<Bits>(tabulated<Vector<U8, 32>>(source)));
  }

  Bits low_;
  Bits high_;
};
#endif

template <FloatType kRounding>
class Fp8Values {
 public:
  static constexpr U32 kStep = 16;

  OVERSPILL_ELEMENT explicit Fp8Values(element::Factor factor)
      : scale_(roundable<kRounding>(factor.scale)) {}

  [[nodiscard]] OVERSPILL_ELEMENT Array<Floats, kStep / kWidth> decode(const U8* codes) const {
    using element::Fp8;
#ifdef __AVX2__
    const auto halves =
        Fp8::half_of(as<Vector<U16, kStep>>(_mm256_cvtepi8_epi16(load<__m128i>(codes))));
#else
    Array<U16, kStep> halves;
    for (U32 i = 0; i < kStep; ++i) halves[i] = Fp8::half_of((codes[i] ^ 128U) - 128U);
#endif
    Array<Floats, kStep / kWidth> values;
    OVERSPILL_UNROLL
    for (U64 i = 0; i < kStep / kWidth; ++i) {
      const Floats levels = load_halves(as<const U8*>(&halves) + 2 * i * kWidth) * Fp8::kPerHalf;
      values[i] = rounded<kRounding>(levels * scale_);
    }
    return values;
  }

 private:
  float scale_;
};

// Calls `use.operator()<Values>()` with the fastest class that can decode the band.
template <typename Format>
OVERSPILL_ELEMENT void with_values_for(const element::BandArgs& band, const auto& use) {
  const auto use_rounded = [&]<FloatType kRounding>() {
    if constexpr (Format::kValues == 1) {
      use.template operator()<Fp8Values<kRounding>>();
    } else {
      use.template operator()<NibbleValues<Format, kRounding>>();
    }
  };
  const FloatType rounding = band.scaling.rounding;
  if (rounding == FloatType::kFloat32)
    return use_rounded.template operator()<FloatType::kFloat32>();
  if (rounding == FloatType::kFloat16)
    return use_rounded.template operator()<FloatType::kFloat16>();
#ifdef OVERSPILL_HAS_BYTE_TABLES
  if constexpr (Format::kValues == 2 && !Format::kHasByteScales) {
    if ((band.columns | 1U << band.scaling.column_shift) % NibbleBytes<Format>::kStep == 0)
      return use.template operator()<NibbleBytes<Format>>();
  }
#endif
  use_rounded.template operator()<FloatType::kBFloat16>();
}

}  // namespace overspill::OVERSPILL_TARGET
