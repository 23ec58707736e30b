#pragma once

// What the GPU kernel that makes many small copies takes. NVRTC compiles it too.

#include "kernels/element.h"

namespace overspill::element {

// Small enough to be a GPU kernel's argument.
inline constexpr U32 kMostCopies = 128;
// Every address and size is a multiple of this.
inline constexpr U32 kCopyWordBytes = 16;

struct SmallCopy {
  U64 to;  // Both are the GPU's addresses.
  U64 from;
  U32 words;
};

// A block makes one copy.
struct CopyArgs {
  SmallCopy copies[kMostCopies];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace overspill::element
