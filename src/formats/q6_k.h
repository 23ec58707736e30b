#pragma once

#include "formats/format.h"

namespace overspill::element {

// Six bits for each value, stored plus 32: 128 bytes of low nibbles and 64 of high pairs. Then
// come a signed scale for each 16 values, and an fp16 factor for those.
//
// Each half has four runs of 32 values. Runs 0 and 2 share 32 bytes of nibbles, as do runs 1 and 3,
// and all four share 32 bytes of pairs.
struct Q6K : Format {
  static constexpr const char* kName = "Q6_K";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 210;

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& lanes, const U8* codes, const U8* /*scales*/,
                                       const Emit& emit) {
    const float factor = Lanes::half(codes + 208);
    OVERSPILL_UNROLL
    for (U64 half = 0; half < 2; ++half) {
      const auto scales = Lanes::scaled(load_u64(codes + 192 + 8 * half), factor);
      OVERSPILL_UNROLL
      for (U32 at = 0; at < 32; at += Lanes::kStep) {
        const auto emit_run = [&](U32 run, auto low, auto high) {
          const auto code = (low & 0x0fU) | (high & 0x30U);
          emit(static_cast<U32>(128 * half) + 32 * run + at,
               Lanes::floats(code - 32U) * scales[2 * run + at / 16]);
        };
        const auto even = lanes.bytes(codes + 64 * half + at);
        const auto odd = lanes.bytes(codes + 64 * half + 32 + at);
        const auto pairs = lanes.bytes(codes + 128 + 32 * half + at);
        emit_run(0, even, pairs << 4);
        emit_run(1, odd, pairs << 2);
        emit_run(2, even >> 4, pairs);
        emit_run(3, odd >> 4, pairs >> 2);
      }
    }
  }
};

}  // namespace overspill::element
