#pragma once

// AdamW's moments in 8 bits, for every CPU target and the GPU. docs/formats.md has the layout.
//
// A code stands for a float with 4 bits of mantissa, or 2 if it is far below its group's largest.
// The group shares an exponent and no other scale, for two reasons. Coding then takes no division
// or root, for which the host has no time. And a value stays exact when its neighbours change, so
// rounding adds noise only in proportion to its own change.

#include "kernels/element.h"

namespace overspill::element {

inline constexpr U32 kMomentGroup = 64;
inline constexpr U32 kMomentGroupBytes = kMomentGroup + 1;  // The codes, then the exponent.

// Values come and go as bf16, and are worked on in 16 bits, of which a vector holds more.
template <bool kSigned>
struct ByteMoment {
  static constexpr short kCodes = kSigned ? 128 : 256;
  static constexpr short kCoarseCodes = kCodes / 4;
  static constexpr short kOctaves = kCoarseCodes / 4 + (kCodes - kCoarseCodes) / 16;

  static OVERSPILL_ELEMENT short larger(short a, short b) { return a > b ? a : b; }
  static OVERSPILL_ELEMENT short smaller(short a, short b) { return a < b ? a : b; }
  // The exponent and the first 4 bits of the mantissa.
  static OVERSPILL_ELEMENT short level_of(U16 value) {
    return static_cast<short>(static_cast<U16>(value & 0x7fffU) >> 3);
  }
  static OVERSPILL_ELEMENT U8 exponent_for(short highest_level) {
    return static_cast<U8>(larger(static_cast<short>((highest_level >> 4) + 1 - kOctaves), 0));
  }

  // `noise` is below 4, and rounds the coarse codes.
  static OVERSPILL_ELEMENT U8 encode(U16 value, U8 exponent, short noise) {
    const auto level = static_cast<short>(level_of(value) - static_cast<short>(exponent << 4));
    const auto coarse = static_cast<short>(static_cast<short>(level + noise) >> 2);
    const short code = larger(larger(static_cast<short>(level - 3 * kCoarseCodes), coarse), 0);
    return static_cast<U8>(kSigned ? code | (value >> 8 & 0x80) : code);
  }

  // A first moment that is too small becomes zero, and a second moment the least that the group can
  // hold. Both can only shorten a step.
  static OVERSPILL_ELEMENT U16 decode(U8 stored, U8 exponent) {
    const auto code = static_cast<short>(stored & (kCodes - 1));
    const short level =
        smaller(static_cast<short>(4 * code), static_cast<short>(code + 3 * kCoarseCodes));
    const auto magnitude = static_cast<U16>((level << 3) + (exponent << 7));
    if constexpr (!kSigned) return magnitude;
    return static_cast<U16>((code == 0 ? U16{0} : magnitude) | (stored & 0x80) << 8);
  }
};

using FirstByteMoment = ByteMoment<true>;
using SecondByteMoment = ByteMoment<false>;

// What `encode` takes. `noise` is below 2^19, and rounds to the fine codes.
OVERSPILL_ELEMENT U16 with_noise(float value, U32 noise) {
  return static_cast<U16>((canonical_bits(value) + noise) >> 16);
}

// Each step starts at a random position, so noise that only counts in strides is good enough.
inline constexpr U32 kNoiseStride = 0x9e3779b1U;
OVERSPILL_ELEMENT U32 fine_noise(const AdamWArgs& args, U64 i) {
  return (args.noise_position + static_cast<U32>(i)) * kNoiseStride;
}

// Takes element `i`'s moments as they were decoded, and leaves them ready to be encoded.
template <typename Format>
OVERSPILL_ELEMENT void adamw_decoded(const AdamWArgs& args, U64 i, U32 noise, U16& first,
                                     U16& second) {
  const Moments next = next_moments<Format>(args, i, U32{first} << 16, U32{second} << 16);
  update_weight<Format>(args, i, next.first, next.second);
  first = with_noise(next.first, noise & 0x7ffffU);
  second = with_noise(next.second, noise >> 13);
}

struct CoarseNoise {
  short first;
  short second;
};

OVERSPILL_ELEMENT CoarseNoise coarse_noise(const AdamWArgs& args, U64 group) {
  const U32 bits = noise_at(args.noise_position + static_cast<U32>(group) * kMomentGroup);
  return {static_cast<short>(bits & 3), static_cast<short>(bits >> 30)};
}

inline constexpr U32 kGroupThreads = kMomentGroup / 2;

// One GPU thread's two elements of a group, which a warp takes. `highest` gives the largest of its
// argument over the warp, so every thread has read the exponents before one writes them.
template <typename Format, typename Highest>
OVERSPILL_ELEMENT void adamw_thread(const AdamWArgs& args, U64 group, U32 thread,
                                    const Highest& highest) {
  using First = FirstByteMoment;
  using Second = SecondByteMoment;
  U8* firsts = static_cast<U8*>(args.exp_avg) + group * kMomentGroupBytes;
  U8* seconds = static_cast<U8*>(args.exp_avg_sq) + group * kMomentGroupBytes;
  Array<U16, 2> first{};
  Array<U16, 2> second{};
  OVERSPILL_UNROLL
  for (U32 k = 0; k < 2; ++k) {
    const U32 lane = thread + k * kGroupThreads;
    const U64 i = group * kMomentGroup + lane;
    if (i >= args.elements) continue;
    first[k] = First::decode(firsts[lane], firsts[kMomentGroup]);
    second[k] = Second::decode(seconds[lane], seconds[kMomentGroup]);
    adamw_decoded<Format>(args, i, fine_noise(args, i), first[k], second[k]);
  }
  const auto level = [&](const Array<U16, 2>& values) {
    return highest(First::larger(First::level_of(values[0]), First::level_of(values[1])));
  };
  const U8 first_exponent = First::exponent_for(level(first));
  const U8 second_exponent = Second::exponent_for(level(second));
  const CoarseNoise noise = coarse_noise(args, group);
  OVERSPILL_UNROLL
  for (U32 k = 0; k < 2; ++k) {
    firsts[thread + k * kGroupThreads] = First::encode(first[k], first_exponent, noise.first);
    seconds[thread + k * kGroupThreads] = Second::encode(second[k], second_exponent, noise.second);
  }
  if (thread > 0) return;
  firsts[kMomentGroup] = first_exponent;
  seconds[kMomentGroup] = second_exponent;
}

}  // namespace overspill::element
