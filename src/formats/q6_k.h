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

  template <typename Lanes>
  struct Unpacked {
    struct {
      typename Lanes::template SignedBytes<128> codes;
      typename Lanes::Scaled scales;
    } halves[2];  // NOLINT(modernize-avoid-c-arrays): see base/portable.h.
  };

  template <typename Lanes>
  static OVERSPILL_ELEMENT void unpack(const Lanes& lanes, const U8* codes, const U8* /*scales*/,
                                       Unpacked<Lanes>& to) {
    OVERSPILL_UNROLL
    for (U64 half = 0; half < 2; ++half) {
      to.halves[half].scales.set(load_u64(codes + 192 + 8 * half), Lanes::half(codes + 208));
      OVERSPILL_UNROLL
      for (U32 at = 0; at < 32; at += Lanes::kPackedStep) {
        const auto set_run = [&](U32 run, auto low, auto high) {
          to.halves[half].codes.set(32 * run + at, (low & 0x0f0f0f0fU) | (high & 0x30303030U), 32);
        };
        const auto even = lanes.packed_bytes(codes + 64 * half + at);
        const auto odd = lanes.packed_bytes(codes + 64 * half + 32 + at);
        const auto pairs = lanes.packed_bytes(codes + 128 + 32 * half + at);
        set_run(0, even, pairs << 4);
        set_run(1, odd, pairs << 2);
        set_run(2, even >> 4, pairs);
        set_run(3, odd >> 4, pairs >> 2);
      }
    }
  }

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& /*lanes*/, const U8* /*codes*/,
                                       const Unpacked<Lanes>& unpacked, const Emit& emit) {
    OVERSPILL_UNROLL
    for (U32 half = 0; half < 2; ++half) {
      const auto& [codes, scales] = unpacked.halves[half];
      OVERSPILL_UNROLL
      for (U32 at = 0; at < 128; at += Lanes::kStep) {
        emit(codes[at] * scales[at / 16]);
      }
    }
  }
};

}  // namespace overspill::element
