#pragma once

// The widest vectors of the instruction set that is being compiled for, and those operations on
// them that the compiler's own operators lack.

#ifdef __AVX2__
// GCC 12 warns of the registers that its own intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "formats/floats.h"
#include "kernels/element.h"

namespace overspill::OVERSPILL_TARGET {

using element::Array;
using element::FloatType;
using element::U16;
using element::U32;
using element::U64;
using element::U8;

template <typename Value, U32 kCount>
struct VectorOf {
  // GCC drops the attribute from an alias template.
  typedef Value Type __attribute__((vector_size(kCount * sizeof(Value))));  // NOLINT(*-use-using)
};
template <typename Value, U32 kCount>
using Vector = typename VectorOf<Value, kCount>::Type;

#if defined(__AVX512F__)
inline constexpr U32 kWidth = 16;
#define OVERSPILL_WIDE(operation) _mm512_##operation
#elif defined(__AVX2__)
inline constexpr U32 kWidth = 8;
#define OVERSPILL_WIDE(operation) _mm256_##operation
#else
inline constexpr U32 kWidth = 4;
#endif

using Floats = Vector<float, kWidth>;
using Words = Vector<U32, kWidth>;
using Integers = Vector<int, kWidth>;
using Shorts = Vector<short, 2 * kWidth>;
using Bits = Vector<long long, kWidth / 2>;  // What intrinsics take.

template <typename Value>
OVERSPILL_ELEMENT Value load(const void* at) {
  Value value;
  __builtin_memcpy(&value, at, sizeof(value));
  return value;
}

template <typename To>
OVERSPILL_ELEMENT To as(auto vector) {
  return reinterpret_cast<To>(vector);
}

// Of words that are read as signed.
OVERSPILL_ELEMENT Floats to_floats(Words words) {
  return __builtin_convertvector(as<Integers>(words), Floats);
}

#ifdef __AVX2__

OVERSPILL_ELEMENT Floats multiply_add(Floats a, Floats b, Floats c) {
  return OVERSPILL_WIDE(fmadd_ps)(a, b, c);
}

// These three load kWidth values.
OVERSPILL_ELEMENT Words load_bytes(const U8* at) {
  return as<Words>(
      OVERSPILL_WIDE(cvtepu8_epi32)(kWidth == 8 ? _mm_loadu_si64(at) : load<__m128i>(at)));
}
OVERSPILL_ELEMENT Words load_shorts(const U8* at) {
  return as<Words>(OVERSPILL_WIDE(cvtepu16_epi32)(load<Vector<long long, kWidth / 4>>(at)));
}
OVERSPILL_ELEMENT Floats load_halves(const U8* at) {
  return OVERSPILL_WIDE(cvtph_ps)(load<Vector<long long, kWidth / 4>>(at));
}

OVERSPILL_ELEMENT float load_half(const U8* at) { return _cvtsh_ss(load<U16>(at)); }

// Of words that are below 2^16.
OVERSPILL_ELEMENT Floats widen_halves(Words halves) {
#ifdef __AVX512F__
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(as<Bits>(halves)));
#else
  const Bits both = as<Bits>(halves);
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#endif
}

// Each byte, which must be below 16, picks one of 16.
OVERSPILL_ELEMENT Words look_up_bytes(Words bytes, U64 first_eight, U64 last_eight) {
  Bits table;
  for (U32 i = 0; i < kWidth / 2; ++i) table[i] = i % 2 == 0 ? first_eight : last_eight;
  return as<Words>(OVERSPILL_WIDE(shuffle_epi8)(table, as<Bits>(bytes)));
}

// Lane i of the four vectors gets the 16 bytes at `base + offsets[i]`.
OVERSPILL_ELEMENT Array<Words, 4> load_transposed(const U8* base, const U64* offsets) {
  const auto every_fourth = [&](U32 first) -> Bits {
    const auto part = [&](U32 i) { return load<__m128i>(base + offsets[first + 4 * i]); };
#ifdef __AVX512F__
    const Bits two = _mm512_inserti32x4(_mm512_castsi128_si512(part(0)), part(1), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(two, part(2), 2), part(3), 3);
#else
    return _mm256_inserti128_si256(_mm256_castsi128_si256(part(0)), part(1), 1);
#endif
  };
  const Array<Bits, 4> rows{every_fourth(0), every_fourth(1), every_fourth(2), every_fourth(3)};
  const Array<Bits, 2> early{OVERSPILL_WIDE(unpacklo_epi32)(rows[0], rows[1]),
                             OVERSPILL_WIDE(unpacklo_epi32)(rows[2], rows[3])};
  const Array<Bits, 2> late{OVERSPILL_WIDE(unpackhi_epi32)(rows[0], rows[1]),
                            OVERSPILL_WIDE(unpackhi_epi32)(rows[2], rows[3])};
  return {as<Words>(OVERSPILL_WIDE(unpacklo_epi64)(early[0], early[1])),
          as<Words>(OVERSPILL_WIDE(unpackhi_epi64)(early[0], early[1])),
          as<Words>(OVERSPILL_WIDE(unpacklo_epi64)(late[0], late[1])),
          as<Words>(OVERSPILL_WIDE(unpackhi_epi64)(late[0], late[1]))};
}

// Multiplies each lane's unsigned bytes by four signed ones, and adds neighbours.
OVERSPILL_ELEMENT Shorts add_byte_products(Shorts sums, Words bytes, U32 factors) {
  sums += as<Shorts>(OVERSPILL_WIDE(maddubs_epi16)(as<Bits>(bytes), as<Bits>(Words{} + factors)));
  asm("" : "+v"(sums));  // Or GCC takes all products first, and runs out of registers.
  return sums;
}

// The same of each lane's two shorts, with no earlier sum.
OVERSPILL_ELEMENT Words short_products(Words shorts, U32 factors) {
  return as<Words>(OVERSPILL_WIDE(madd_epi16)(as<Bits>(shorts), as<Bits>(Words{} + factors)));
}

// Adds each lane's two shorts, and multiplies by `factor`, which fits in one.
OVERSPILL_ELEMENT Words add_shorts(Shorts shorts, U32 factor) {
  return short_products(as<Words>(shorts), factor * 0x00010001U);
}

#else

OVERSPILL_ELEMENT Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

OVERSPILL_ELEMENT Words load_bytes(const U8* at) {
  return __builtin_convertvector(load<Vector<U8, kWidth>>(at), Words);
}
OVERSPILL_ELEMENT Words load_shorts(const U8* at) {
  return __builtin_convertvector(load<Vector<U16, kWidth>>(at), Words);
}
OVERSPILL_ELEMENT Floats widen_halves(Words halves) {
  const auto widen = [&](U32 i) { return element::Float16::widen(halves[i]); };
  return Floats{widen(0), widen(1), widen(2), widen(3)};
}
OVERSPILL_ELEMENT Floats load_halves(const U8* at) { return widen_halves(load_shorts(at)); }
OVERSPILL_ELEMENT float load_half(const U8* at) { return element::Float16::widen(load<U16>(at)); }

OVERSPILL_ELEMENT Words look_up_bytes(Words bytes, U64 first_eight, U64 last_eight) {
  const auto table = as<Vector<U8, 16>>(Vector<U64, 2>{first_eight, last_eight});
  auto each = as<Vector<U8, 16>>(bytes);
#ifdef __clang__
  for (U32 i = 0; i < 16; ++i) each[i] = table[each[i]];
#else
  each = __builtin_shuffle(table, each);
#endif
  return as<Words>(each);
}

OVERSPILL_ELEMENT Array<Words, 4> load_transposed(const U8* base, const U64* offsets) {
  const auto words = [&](U64 i) {
    const auto of = [&](U32 lane) { return load<Words>(base + offsets[lane])[i]; };
    return Words{of(0), of(1), of(2), of(3)};
  };
  return {words(0), words(1), words(2), words(3)};
}

OVERSPILL_ELEMENT Shorts add_byte_products(Shorts sums, Words bytes, U32 factors) {
  const auto wide = as<Shorts>(Words{} + factors);
  return sums + as<Shorts>(bytes & 0x00ff00ffU) * (as<Shorts>(as<Words>(wide) << 8) >> 8) +
         as<Shorts>(bytes >> 8 & 0x00ff00ffU) * (wide >> 8);
}

OVERSPILL_ELEMENT Words add_shorts(Shorts shorts, U32 factor) {
  const Integers low = as<Integers>(as<Words>(shorts) << 16) >> 16;
  return as<Words>(low + (as<Integers>(shorts) >> 16)) * factor;
}

#endif

template <FloatType kType>
OVERSPILL_ELEMENT Floats load_floats(const U8* at) {
  if constexpr (kType == FloatType::kFloat32) return load<Floats>(at);
  if constexpr (kType == FloatType::kBFloat16) return as<Floats>(load_shorts(at) << 16);
  return load_halves(at);
}

// Adds the upper half of the lanes to the lower, until there are kLeft.
template <U32 kLeft, U32 kCount>
OVERSPILL_ELEMENT Vector<float, kLeft> halved_to(Vector<float, kCount> lanes) {
  if constexpr (kCount == kLeft) {
    return lanes;
  } else {
    const auto halves = __builtin_bit_cast(Array<Vector<float, kCount / 2>, 2>, lanes);
    return halved_to<kLeft, kCount / 2>(halves[0] + halves[1]);
  }
}

}  // namespace overspill::OVERSPILL_TARGET
