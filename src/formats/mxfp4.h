#pragma once

#include "formats/format.h"

namespace overspill::element {

// 32 floats of four bits share a power of two. Each is a sign and one of 0, 0.5, 1, 1.5, 2, 3, 4
// and 6. These are doubled to make integers, and the power is halved to match.
struct Mxfp4Values : Quantized {
  static constexpr U32 kValues = 32;
  static constexpr U32 kLargestCode = 24;
  static constexpr U32 kZero = 12;

  template <U64 kMinusZero, typename Lanes, typename Words>
  static OVERSPILL_ELEMENT Run<Lanes> run_of(typename Lanes::Piece nibbles, Words exponent) {
    constexpr U64 kZeros = 0x0101010101010101ULL * kZero;
    constexpr U64 kDoubled = 0x0c08060403020100ULL;
    constexpr U64 kNegative = kZeros - kDoubled - kZero + kMinusZero;
    // 2^(exponent - 128), of which the two smallest are subnormal.
    const Words power = exponent < 2U ? (exponent + 1U) << 21 : (exponent - 1U) << 23;
    return {Lanes::look_up(nibbles, kZeros + kDoubled, kNegative), {Lanes::from_bits(power)}};
  }
};

// As GGUF has it: the exponent, and 16 bytes whose low nibbles are the first 16 values. There is
// no negative zero.
struct Mxfp4 : Mxfp4Values {
  static constexpr const char* kName = "MXFP4";
  static constexpr U32 kBytes = 17;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    return run_of<kZero, Lanes>(group.piece(1), group.byte(0));
  }
};

// As safetensors files have it: the exponents are a tensor of their own, and a byte holds two
// neighbours, the earlier in its low nibble.
struct Mxfp4Pairs : Mxfp4Values {
  static constexpr const char* kName = "MXFP4_PAIRS";
  static constexpr U32 kBytes = 16;
  static constexpr U32 kScaleBytes = 1;
  static constexpr U32 kNegativeZero = kLargestCode + 1;
  static constexpr bool kIsPaired = true;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 /*run*/) {
    constexpr U32 kMinusZero = Lanes::kDecodes ? kNegativeZero : kZero;
    return run_of<kMinusZero, Lanes>(group.piece(0), group.scale_byte());
  }
};

}  // namespace overspill::element
