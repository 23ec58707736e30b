#pragma once

#include "formats/nf4.h"

namespace overspill::element {

OVERSPILL_TABLE Array<float, 16> kFp4Levels{
    {0.0F, 0.0625F / 12, 8.0F / 12, 1.0F, 4.0F / 12, 0.5F, 2.0F / 12, 0.25F,  //
     -0.0F, -0.0625F / 12, -8.0F / 12, -1.0F, -4.0F / 12, -0.5F, -2.0F / 12, -0.25F}};

// bitsandbytes' default type. Only its levels differ from NF4's.
struct Fp4 : Nf4 {
  static constexpr const char* kName = "FP4";
  static constexpr bool kHasSignBit = true;

  static OVERSPILL_ELEMENT float level(U32 code) { return kFp4Levels[code]; }
};

}  // namespace overspill::element
