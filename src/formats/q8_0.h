#pragma once

#include "formats/format.h"

namespace overspill::element {

// An fp16 scale, and then a signed byte for each value.
struct Q8 : Format {
  static constexpr const char* kName = "Q8_0";
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = 34;

  template <typename Lanes>
  using Unpacked = float;  // The scale.

  template <typename Lanes>
  static OVERSPILL_ELEMENT void unpack(const Lanes& /*lanes*/, const U8* codes,
                                       const U8* /*scales*/, Unpacked<Lanes>& to) {
    to = Lanes::half(codes);
  }

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& lanes, const U8* codes,
                                       const Unpacked<Lanes>& scale, const Emit& emit) {
    OVERSPILL_UNROLL
    for (U32 at = 0; at < kValues; at += Lanes::kStep) {
      emit(lanes.signed_bytes(codes + 2 + at) * scale);
    }
  }
};

}  // namespace overspill::element
