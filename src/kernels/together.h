#pragma once

// Several calls of one GPU kernel in one launch, since a small one takes little longer than its
// launch. None may read what another writes. NVRTC compiles this too.

#include "base/portable.h"

namespace overspill::element {

template <typename Args>
struct Together {
  static constexpr U32 kMostCalls = 3;

  Array<U32, kMostCalls> first_blocks;  // Past the last block, for a call that is not made.
  Array<Args, kMostCalls> calls;

  [[nodiscard]] OVERSPILL_ELEMENT U32 call_of(U32 block) const {
    return (block >= first_blocks[1] ? 1 : 0) + (block >= first_blocks[2] ? 1 : 0);
  }
};

}  // namespace overspill::element
