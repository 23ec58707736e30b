#pragma once

#include "formats/format.h"

namespace overspill::element {

// Eight runs of 32 values, each a nibble times its run's scale, less its run's minimum. First come
// two fp16 factors, for the scales and the minimums, and then those as 6-bit numbers in 12 bytes.
// Two runs share 32 bytes, of which the earlier has the low nibbles.
struct Q4K : Format {
  static constexpr const char* kName = "Q4_K";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 144;

  // A byte for each run. The last four have their low bits in `nibbles`, and their high bits on
  // top of the first four.
  static OVERSPILL_ELEMENT U64 six_bit_numbers(U32 first, U32 nibbles) {
    const U32 last = (nibbles & 0x0f0f0f0fU) | (first >> 2 & 0x30303030U);
    return (first & 0x3f3f3f3fU) | U64{last} << 32;
  }

  template <typename Lanes>
  struct Unpacked {
    typename Lanes::Scaled scales;
    typename Lanes::Scaled minimums;
  };

  template <typename Lanes>
  static OVERSPILL_ELEMENT void unpack(const Lanes& /*lanes*/, const U8* codes,
                                       const U8* /*scales*/, Unpacked<Lanes>& to) {
    const U32 nibbles = load_u32(codes + 12);
    to.scales.set(six_bit_numbers(load_u32(codes + 4), nibbles), Lanes::half(codes));
    to.minimums.set(six_bit_numbers(load_u32(codes + 8), nibbles >> 4), Lanes::half(codes + 2));
  }

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& lanes, const U8* codes,
                                       const Unpacked<Lanes>& unpacked, const Emit& emit) {
    OVERSPILL_UNROLL
    for (U32 run = 0; run < 8; ++run) {
      const auto value_of = Lanes::cheap_map([&](auto code) {
        return Lanes::exact_product_less(Lanes::floats(code), unpacked.scales[run],
                                         unpacked.minimums[run]);
      });
      const U8* shared = codes + 16 + U64{32} * (run / 2);
      OVERSPILL_UNROLL
      for (U32 at = 0; at < 32; at += Lanes::kStep) {
        emit(value_of(lanes.bytes(shared + at) >> run % 2 * 4));
      }
    }
  }
};

}  // namespace overspill::element
