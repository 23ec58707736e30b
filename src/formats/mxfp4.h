#pragma once

#include "formats/format.h"

namespace overspill::element {

// 32 floats of four bits share a power of two. Each is a sign and one of 0, 0.5, 1, 1.5, 2, 3, 4
// and 6. These are doubled to make integers, and the power is halved to match.
namespace mxfp4 {

// 2^(exponent - 128), of which the two smallest are subnormal.
OVERSPILL_ELEMENT float half_power(U32 exponent) {
  return float_of(exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23);
}

template <typename Integers>
OVERSPILL_ELEMENT Integers doubled_magnitude(Integers code) {
  return (0xc8643210U >> ((code & 7U) << 2)) & 15U;
}

}  // namespace mxfp4

// As GGUF has it: the exponent, and 16 bytes whose low nibbles are the first 16 values. There is
// no negative zero.
struct Mxfp4 : Format {
  static constexpr const char* kName = "MXFP4";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 17;

  template <typename Lanes>
  using Unpacked = float;  // The scale.

  template <typename Lanes>
  static OVERSPILL_ELEMENT void unpack(const Lanes& /*lanes*/, const U8* codes,
                                       const U8* /*scales*/, Unpacked<Lanes>& to) {
    to = mxfp4::half_power(codes[0]);
  }

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& lanes, const U8* codes,
                                       const Unpacked<Lanes>& scale, const Emit& emit) {
    const auto value_of = Lanes::map([scale](auto code) {
      const auto sign = code >> 3;
      return Lanes::floats((mxfp4::doubled_magnitude(code) ^ (0U - sign)) + sign) * scale;
    });
    OVERSPILL_UNROLL
    for (U32 at = 0; at < kValues; at += Lanes::kStep) {
      emit(value_of(lanes.bytes(codes + 1 + at % 16) >> at / 16 * 4));
    }
  }
};

// As safetensors files have it: the exponents are a tensor of their own, and a byte holds two
// neighbours, the earlier in its low nibble.
struct Mxfp4Pairs : Format {
  static constexpr const char* kName = "MXFP4_PAIRS";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 16;
  static constexpr U32 kScaleBytes = 1;

  template <typename Lanes>
  using Unpacked = float;  // The scale.

  template <typename Lanes>
  static OVERSPILL_ELEMENT void unpack(const Lanes& /*lanes*/, const U8* /*codes*/,
                                       const U8* scales, Unpacked<Lanes>& to) {
    to = mxfp4::half_power(scales[0]);
  }

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& lanes, const U8* codes,
                                       const Unpacked<Lanes>& scale, const Emit& emit) {
    const auto value_of = Lanes::map([scale](auto code) {
      const auto signed_one = Lanes::floats(1U - (code >> 2 & 2U));
      return Lanes::floats(mxfp4::doubled_magnitude(code)) * signed_one * scale;
    });
    OVERSPILL_UNROLL
    for (U32 at = 0; at < kValues; at += Lanes::kStep) {
      emit(value_of(lanes.nibbles(codes + at / 2)));
    }
  }
};

}  // namespace overspill::element
