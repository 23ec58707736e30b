#pragma once

// Plain floats, for the rows that stand beside quantized ones and for whatever else is multiplied
// where it lies.

#include "formats/format.h"

namespace overspill::element {

template <typename Self, U32 kValueBytes>
struct Floats : Format {
  static constexpr U32 kValues = 32;
  static constexpr U32 kBytes = kValues * kValueBytes;
  static constexpr bool kIsRagged = true;

  template <typename Lanes>
  struct Unpacked {};

  template <typename Lanes>
  static OVERSPILL_ELEMENT void unpack(const Lanes& /*lanes*/, const U8* /*codes*/,
                                       const U8* /*scales*/, Unpacked<Lanes>& /*to*/) {}

  template <typename Lanes, typename Emit>
  static OVERSPILL_ELEMENT void decode(const Lanes& lanes, const U8* codes,
                                       const Unpacked<Lanes>& /*unpacked*/, const Emit& emit) {
    OVERSPILL_UNROLL
    for (U32 at = 0; at < kValues; at += Lanes::kStep) {
      emit(Self::load(lanes, codes + U64{kValueBytes} * at));
    }
  }

 private:
  Floats() = default;
  friend Self;
};

struct F32 : Floats<F32, 4> {
  static constexpr const char* kName = "F32";
  static OVERSPILL_ELEMENT auto load(const auto& lanes, const U8* at) { return lanes.singles(at); }
};

struct Bf16 : Floats<Bf16, 2> {
  static constexpr const char* kName = "BF16";
  static OVERSPILL_ELEMENT auto load(const auto& lanes, const U8* at) { return lanes.bfloats(at); }
};

struct F16 : Floats<F16, 2> {
  static constexpr const char* kName = "F16";
  static OVERSPILL_ELEMENT auto load(const auto& lanes, const U8* at) { return lanes.halves(at); }
};

}  // namespace overspill::element
