#pragma once

// Chains of PyTorch's operators as one kernel each. They round wherever the chain would, so they
// give its bits. NVRTC compiles this too.

#include "kernels/element.h"

namespace overspill::element {

enum class Chain : U8 {
  kNormalize,  // x / rms(x) * weight. Its operands are x, the weight, and x's mean squares or null.
  kRotate,     // x * cos + rotate_half(x) * sin
  kGate,       // silu(gate) * up. Only on a GPU, whose exp is PyTorch's.
  kAddScaled,  // x + y * factor
};

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no standard library.
struct FusedArgs {
  Chain chain;
  const void* operands[3];
  void* output;
  // Rows are counted over three dimensions, and each is contiguous.
  U32 sizes[3];
  U32 width;
  U64 strides[4][3];  // In elements. Those of the operands, and then the output's.

  float factor;
  float epsilon;
  bool rounds_before_weight;
  bool has_wide_weight;  // It is fp32, whatever x is.
  // The order in which squares are summed. `lanes` is a power of two, at most kMostLanes.
  U32 lanes;
  bool sums_neighbours;  // On a GPU: a lane takes four neighbours at a time.

  [[nodiscard]] OVERSPILL_ELEMENT U32 rows() const { return sizes[0] * sizes[1] * sizes[2]; }
  [[nodiscard]] OVERSPILL_ELEMENT U64 start(U32 operand, U32 row) const {
    const U64* own = strides[operand];
    return row / sizes[2] / sizes[1] * own[0] + row / sizes[2] % sizes[1] * own[1] +
           row % sizes[2] * own[2];
  }
};
// NOLINTEND(modernize-avoid-c-arrays)

constexpr U32 kMostLanes = 512;

template <typename Format>
struct FusedRow {
  using Stored = typename Format::Stored;

  OVERSPILL_ELEMENT FusedRow(const FusedArgs& args, U32 row)
      : first(static_cast<const Stored*>(args.operands[0]) + args.start(0, row)),
        second(static_cast<const Stored*>(args.operands[1]) + args.start(1, row)),
        third(static_cast<const Stored*>(args.operands[2]) + args.start(2, row)),
        output(static_cast<Stored*>(args.output) + args.start(3, row)) {}

  static OVERSPILL_ELEMENT float rounded(float value) {
    return Format::widen(Format::narrow(value));
  }

  [[nodiscard]] OVERSPILL_ELEMENT float square(U32 i) const {
    return Format::widen(first[i]) * Format::widen(first[i]);
  }

  [[nodiscard]] OVERSPILL_ELEMENT Stored normalized(const FusedArgs& args, U32 i,
                                                    float scale) const {
    const float scaled = Format::widen(first[i]) * scale;
    const float weight = args.has_wide_weight ? static_cast<const float*>(args.operands[1])[i]
                                              : Format::widen(second[i]);
    return Format::narrow(weight * (args.rounds_before_weight ? rounded(scaled) : scaled));
  }

  [[nodiscard]] OVERSPILL_ELEMENT Stored scaled_sum(U32 i, float factor) const {
    return Format::narrow(Format::widen(first[i]) + rounded(Format::widen(second[i]) * factor));
  }

  // The pair `i` and `i + half`.
  OVERSPILL_ELEMENT void rotate(U32 i, U32 half) const {
    const float low = Format::widen(first[i]);
    const float high = Format::widen(first[i + half]);
    const auto mix = [this](U32 at, float own, float other) {
      return Format::narrow(rounded(own * Format::widen(second[at])) +
                            rounded(other * Format::widen(third[at])));
    };
    output[i] = mix(i, low, -high);
    output[i + half] = mix(i + half, high, low);
  }

  const Stored* first;
  const Stored* second;
  const Stored* third;
  Stored* output;
};

}  // namespace overspill::element
