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

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& lanes, const U8* codes, const U8* /*scales*/,
                                       const Emit& emit) {
    const U32 nibbles = load_u32(codes + 12);
    const auto scales =
        Lanes::scaled(six_bit_numbers(load_u32(codes + 4), nibbles), Lanes::half(codes));
    const auto minimums =
        Lanes::scaled(six_bit_numbers(load_u32(codes + 8), nibbles >> 4), Lanes::half(codes + 2));
    const auto values_of_run = [&](U32 run) {
      return Lanes::cheap_map([scale = scales[run], minimum = minimums[run]](auto code) {
        return Lanes::exact_product_less(Lanes::floats(code), scale, minimum);
      });
    };
    OVERSPILL_UNROLL
    for (U32 run = 0; run < 8; run += 2) {
      const auto low = values_of_run(run);
      const auto high = values_of_run(run + 1);
      const U8* shared = codes + 16 + U64{16} * run;
      OVERSPILL_UNROLL
      for (U32 at = 0; at < 32; at += Lanes::kStep) {
        const auto pairs = lanes.bytes(shared + at);
        emit(32 * run + at, low(pairs));
        emit(32 * run + 32 + at, high(pairs >> 4));
      }
    }
  }
};

}  // namespace overspill::element
