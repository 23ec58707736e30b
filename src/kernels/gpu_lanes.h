#pragma once

// How one GPU thread reads stored rows. Each instruction of CUDA's has a plain twin here, so that
// tests can run the same code on the host.

#include "kernels/element.h"
#include "kernels/runs.h"

namespace overspill::element {

using GpuPiece = PieceOf<U32>;

#ifdef __CUDACC__

template <typename Value>
OVERSPILL_ELEMENT Value load_aligned(const U8* at) {
  return __ldg(reinterpret_cast<const Value*>(at));
}
OVERSPILL_ELEMENT GpuPiece load_aligned_piece(const U8* at) {
  const uint4 words = load_aligned<uint4>(at);
  return {{words.x, words.y, words.z, words.w}};
}
OVERSPILL_ELEMENT void store_aligned_piece(void* at, const GpuPiece& piece) {
  const auto& words = piece.words;
  *static_cast<uint4*>(at) = {words[0], words[1], words[2], words[3]};
}
OVERSPILL_ELEMENT U32 funnel(U32 low, U32 high, U32 bits) {
  return __funnelshift_r(low, high, bits);
}
OVERSPILL_ELEMENT U32 pick_bytes(U32 low, U32 high, U32 picks) {
  return __byte_perm(low, high, picks);
}
OVERSPILL_ELEMENT void prefetch(const U8* at) { asm volatile("prefetch.L2 [%0];" : : "l"(at)); }
OVERSPILL_ELEMENT float widen_half(U16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#else

// Stops a test at the fault that a GPU would have.
template <U32 kBytes>
OVERSPILL_ELEMENT void check_alignment(const void* at) {
  if (reinterpret_cast<U64>(at) % kBytes != 0) __builtin_trap();
}
template <typename Value>
OVERSPILL_ELEMENT Value load_aligned(const U8* at) {
  check_alignment<sizeof(Value)>(at);
  Value value;
  __builtin_memcpy(&value, at, sizeof(value));
  return value;
}
OVERSPILL_ELEMENT GpuPiece load_aligned_piece(const U8* at) { return load_aligned<GpuPiece>(at); }
OVERSPILL_ELEMENT void store_aligned_piece(void* at, const GpuPiece& piece) {
  check_alignment<sizeof(piece)>(at);
  __builtin_memcpy(at, &piece, sizeof(piece));
}
OVERSPILL_ELEMENT U32 funnel(U32 low, U32 high, U32 bits) {
  return static_cast<U32>((U64{high} << 32 | low) >> bits % 32);
}
// The low three bits of each of four nibbles pick one of eight bytes.
OVERSPILL_ELEMENT U32 pick_bytes(U32 low, U32 high, U32 picks) {
  const auto pick = [&](U32 i) {
    return static_cast<U32>((U64{high} << 32 | low) >> (picks >> 4 * i & 7U) * 8 & 0xffU) << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}
OVERSPILL_ELEMENT void prefetch(const U8* /*at*/) {}
OVERSPILL_ELEMENT float widen_half(U16 bits) { return Float16::widen(bits); }

#endif

// Multiplies four unsigned bytes by four signed ones.
OVERSPILL_ELEMENT U32 add_byte_products(U32 sum, U32 bytes, U32 factors) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(factors));
#else
  OVERSPILL_UNROLL
  for (U32 bit = 0; bit < 32; bit += 8) {
    sum += (bytes >> bit & 0xffU) * (((factors >> bit & 0xffU) ^ 128U) - 128U);
  }
#endif
  return sum;
}

// A group of one row, which starts at a multiple of kAlignment. In kernels/cpu_lanes.h the words
// and floats are vectors. Offsets count bytes from the group's start.
template <U32 kAlignment, bool kForDecoding = false>
struct GpuLanes {
  using Floats = float;
  using Piece = GpuPiece;
  static constexpr bool kDecodes = kForDecoding;  // A product has no use for a negative zero.
  static constexpr bool kMultipliesShorts = false;

  const U8* codes;
  const U8* scales;

  [[nodiscard]] OVERSPILL_ELEMENT Piece piece(U32 at) const {
    if constexpr (kAlignment == 16) return load_aligned_piece(codes + at);
    // Each of these words holds a byte of the piece, and so lies in a page that can be read.
    const U32 skew = reinterpret_cast<U64>(codes + at) % 4;
    const auto load = [&](U64 i) { return load_aligned<U32>(codes + at - skew + 4 * i); };
    const Array<U32, 5> words{load(0), load(1), load(2), load(3), skew != 0 ? load(4) : 0};
    const auto join = [&](U32 i) { return funnel(words[i], words[i + 1], 8 * skew); };
    return {{join(0), join(1), join(2), join(3)}};
  }
  // `at` is a multiple of the size. If groups are aligned to 16, it is a constant.
  [[nodiscard]] OVERSPILL_ELEMENT U32 word(U32 at) const {
    if constexpr (kAlignment == 16) return piece(at / 16 * 16).words[at % 16 / 4];
    return two_bytes(at) | U32{two_bytes(at + 2)} << 16;
  }
  [[nodiscard]] OVERSPILL_ELEMENT U16 two_bytes(U32 at) const {
    if constexpr (kAlignment == 16) return word(at / 4 * 4) >> at % 4 * 8;
    return kAlignment > 1 ? load_aligned<U16>(codes + at) : byte(at) | byte(at + 1) << 8;
  }
  [[nodiscard]] OVERSPILL_ELEMENT float half(U32 at) const { return widen_half(two_bytes(at)); }
  [[nodiscard]] OVERSPILL_ELEMENT U32 byte(U32 at) const { return load_aligned<U8>(codes + at); }
  [[nodiscard]] OVERSPILL_ELEMENT U32 signed_byte(U32 at) const {
    return static_cast<U32>(int{load_aligned<signed char>(codes + at)});
  }
  // The scale that is kept apart.
  [[nodiscard]] OVERSPILL_ELEMENT U32 scale_byte() const { return load_aligned<U8>(scales); }

  // Of a word that is read as signed.
  static OVERSPILL_ELEMENT float floats(U32 word) {
    return static_cast<float>(static_cast<int>(word));
  }
  static OVERSPILL_ELEMENT float from_bits(U32 word) { return float_of(word); }
  static OVERSPILL_ELEMENT float spread(float value) { return value; }
  static OVERSPILL_ELEMENT float multiply_add(float a, float b, float c) {
    return fused_multiply_add(a, b, c);
  }
  // Shifts each word so that bit `from` lands on bit `to`. The bits that come in may be any.
  static OVERSPILL_ELEMENT Piece moved(const Piece& piece, U32 from, U32 to) {
    return piece.map([=](U32 word) { return funnel(word, word, from - to); });
  }
  // The low nibbles and then the high ones, each of which picks one of 16 bytes.
  static OVERSPILL_ELEMENT Array<Piece, 2> look_up(const Piece& nibbles, U64 first, U64 last) {
    const auto four = [=](U32 picks) {
      return pick_bytes(pick_bytes(first, first >> 32, picks), pick_bytes(last, last >> 32, picks),
                        0x3210U | (picks >> 1 & 0x4444U));
    };
    const auto half = [&](U32 picks) {
      return nibbles.map([&](U32 word) { return pick_bytes(four(word), four(word >> 16), picks); });
    };
    return {half(0x6420), half(0x7531)};
  }

  // A sum of products of codes with signed bytes, which come four to a word.
  template <U32 kLargestCode>
  struct Dot {
    U32 sum;
    OVERSPILL_ELEMENT void add(U32 bytes, U32 factors) {
      sum = add_byte_products(sum, bytes, factors);
    }
    [[nodiscard]] OVERSPILL_ELEMENT U32 total(U32 times = 1) const { return sum * times; }
  };
};

// Consecutive floats as they are stored, so that many can be loaded before any is needed.
template <FloatType kType, U32 kCount>
struct StoredFloats {
  static constexpr U32 kValueBytes = FloatFormat<kType>::kBytes;
  Array<GpuPiece, kCount * kValueBytes / 16> pieces;

  template <U32 kAlignment>
  static OVERSPILL_ELEMENT StoredFloats load(const U8* at) {
    StoredFloats stored;
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kCount * kValueBytes / 16; ++i) {
      stored.pieces[i] = GpuLanes<kAlignment>{at, nullptr}.piece(16 * i);
    }
    return stored;
  }

  OVERSPILL_ELEMENT float operator()(U32 i) const {
    const U32 word = pieces[i * kValueBytes / 16].words[i * kValueBytes % 16 / 4];
    if constexpr (kType == FloatType::kFloat32) return float_of(word);
    if constexpr (kType == FloatType::kFloat16) return widen_half(word >> i % 2 * 16);
    return float_of(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
  }
};

// One float, at any alignment.
OVERSPILL_ELEMENT float load_float(FloatType type, const U8* values, U64 index) {
  if (type == FloatType::kFloat32)
    return float_of(GpuLanes<1>{values + 4 * index, nullptr}.word(0));
  const U16 bits = GpuLanes<1>{values + 2 * index, nullptr}.two_bytes(0);
  return type == FloatType::kBFloat16 ? BFloat16::widen(bits) : widen_half(bits);
}

}  // namespace overspill::element
