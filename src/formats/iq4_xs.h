#pragma once

#include "formats/iq4_nl.h"

namespace overspill::element {

// Eight runs of IQ4_NL's nibbles, each with a 6-bit scale that is stored plus 32. Before them come
// an fp16 factor for the scales, their high pairs, and their low nibbles.
struct Iq4Xs : Iq4Nl {
  static constexpr const char* kName = "IQ4_XS";
  static constexpr U32 kValues = 256;
  static constexpr U32 kBytes = 136;

  template <typename Lanes>
  static OVERSPILL_ELEMENT Run<Lanes> unpack(const Lanes& group, U32 run) {
    const auto scale = (group.word(4) >> 4 * run & 15U) | (group.two_bytes(2) >> 2 * run & 3U) << 4;
    return {codes_at(group, 8 + 16 * run), {group.half(0) * Lanes::floats(scale - 32U)}};
  }
};

}  // namespace overspill::element
