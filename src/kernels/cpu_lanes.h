#pragma once

// The lanes of gpu_lanes.h as the widest vectors of the instruction set that is being compiled for.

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

#include "kernels/element.h"

namespace overspill::OVERSPILL_TARGET {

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

template <typename Value>
OVERSPILL_ELEMENT Value load(const void* at) {
  Value value;
  __builtin_memcpy(&value, at, sizeof(value));
  return value;
}

#if defined(__AVX512F__)
inline constexpr U32 kWidth = 16;
#elif defined(__AVX2__)
inline constexpr U32 kWidth = 8;
#else
inline constexpr U32 kWidth = 4;
#endif

struct CpuLanes {
  static constexpr U32 kStep = kWidth;
  using Floats = Vector<float, kStep>;
  using Integers = Vector<U32, kStep>;

  static OVERSPILL_ELEMENT Floats floats(Integers integers) {
    return __builtin_convertvector(reinterpret_cast<Vector<int, kStep>>(integers), Floats);
  }
  static OVERSPILL_ELEMENT Floats singles(const U8* at) { return load<Floats>(at); }
  static OVERSPILL_ELEMENT Floats bfloats(const U8* at) {
    return reinterpret_cast<Floats>(words(at) << 16);
  }
  static OVERSPILL_ELEMENT auto untabulated(auto function) {
    return [function](Integers codes) { return function(codes & 15U); };
  }
  // Into the second-level cache. The processor's own prefetcher stops at each page.
  static OVERSPILL_ELEMENT void look_ahead(const U8* at, U32 bytes) {
    for (U32 line = 0; line < bytes; line += 64) __builtin_prefetch(at + 4096 + line, 0, 2);
  }

  // From memory, a load can broadcast or widen with no help from the shuffle units.
  static OVERSPILL_ELEMENT void keep(auto& unpacked) { asm("" : "+m"(unpacked)); }

  static constexpr U32 kPackedStep = kStep < 8 ? 16 : 32;
  using Packed = Vector<U32, kPackedStep / 4>;
  static OVERSPILL_ELEMENT Packed packed_bytes(const U8* at) { return load<Packed>(at); }

  template <U32 kCount>
  struct SignedBytes {
    alignas(kPackedStep) U8 all[kCount];  // NOLINT(modernize-avoid-c-arrays): see cpu_target.cc.
    OVERSPILL_ELEMENT void set(U32 at, Packed packed, U8 bias) {
      const auto less = reinterpret_cast<Vector<U8, kPackedStep>>(packed) - bias;
      __builtin_memcpy(all + at, &less, sizeof(less));
    }
    OVERSPILL_ELEMENT Floats operator[](U32 at) const { return signed_bytes(all + at); }
  };

  struct Scaled {
    float values[8];  // NOLINT(modernize-avoid-c-arrays): see cpu_target.cc.
    OVERSPILL_ELEMENT float operator[](U32 i) const { return values[i]; }
    OVERSPILL_ELEMENT void set(U64 bytes, float factor) {
#ifdef __AVX2__
      const __m256i wide = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(static_cast<long long>(bytes)));
      _mm256_storeu_ps(values, _mm256_cvtepi32_ps(wide) * factor);
#else
      for (U32 i = 0; i < 8; ++i) {
        values[i] = static_cast<float>(static_cast<signed char>(bytes >> 8 * i)) * factor;
      }
#endif
    }
  };

#ifdef __AVX2__
  static OVERSPILL_ELEMENT float half(const U8* at) { return _cvtsh_ss(load<U16>(at)); }
#endif

#if defined(__AVX512F__)
  static OVERSPILL_ELEMENT Integers bytes(const U8* at) {
    return reinterpret_cast<Integers>(_mm512_cvtepu8_epi32(load<__m128i>(at)));
  }
  static OVERSPILL_ELEMENT Floats signed_bytes(const U8* at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(at)));
  }
  static OVERSPILL_ELEMENT Integers nibbles(const U8* at) {
    const __m512i both =
        _mm512_mask_set1_epi32(_mm512_set1_epi32(load<int>(at)), 0xff00, load<int>(at + 4));
    return reinterpret_cast<Integers>(both) >>
           Integers{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
  }
  static OVERSPILL_ELEMENT Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
  }
  static OVERSPILL_ELEMENT Integers words(const U8* at) {
    return reinterpret_cast<Integers>(_mm512_cvtepu16_epi32(load<__m256i>(at)));
  }
  static OVERSPILL_ELEMENT Floats halves(const U8* at) {
    return _mm512_cvtph_ps(load<__m256i>(at));
  }
  static OVERSPILL_ELEMENT Floats exact_product_less(Floats values, float factor, float less) {
    return values * factor - less;  // Each of the two can broadcast from memory at no cost.
  }
  static OVERSPILL_ELEMENT auto map(auto function) {
    const Floats table = function(Integers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
    return [table](Integers codes) -> Floats {
      return _mm512_permutexvar_ps(reinterpret_cast<__m512i>(codes), table);
    };
  }
  static OVERSPILL_ELEMENT auto cheap_map(auto function) { return map(function); }

#elif defined(__AVX2__)
  static OVERSPILL_ELEMENT Integers bytes(const U8* at) {
    return reinterpret_cast<Integers>(_mm256_cvtepu8_epi32(_mm_loadu_si64(at)));
  }
  static OVERSPILL_ELEMENT Floats signed_bytes(const U8* at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(at)));
  }
  static OVERSPILL_ELEMENT Integers nibbles(const U8* at) {
    return load<U32>(at) >> Integers{0, 4, 8, 12, 16, 20, 24, 28};
  }
  static OVERSPILL_ELEMENT Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
  }
  static OVERSPILL_ELEMENT Integers words(const U8* at) {
    return reinterpret_cast<Integers>(_mm256_cvtepu16_epi32(load<__m128i>(at)));
  }
  static OVERSPILL_ELEMENT Floats halves(const U8* at) {
    return _mm256_cvtph_ps(load<__m128i>(at));
  }
  static OVERSPILL_ELEMENT Floats exact_product_less(Floats values, float factor, float less) {
    return _mm256_fmsub_ps(values, _mm256_set1_ps(factor), _mm256_set1_ps(less));
  }
  static OVERSPILL_ELEMENT auto map(auto function) {
    const Floats low = function(Integers{0, 1, 2, 3, 4, 5, 6, 7});
    const Floats high = function(Integers{8, 9, 10, 11, 12, 13, 14, 15});
    return [low, high](Integers codes) -> Floats {
      const auto indices = reinterpret_cast<__m256i>(codes);
      return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, indices),
                              _mm256_permutevar8x32_ps(high, indices),
                              reinterpret_cast<__m256>(codes << 28));
    };
  }
  static OVERSPILL_ELEMENT auto cheap_map(auto function) { return untabulated(function); }

#else
  static OVERSPILL_ELEMENT Integers bytes(const U8* at) {
    return __builtin_convertvector(load<Vector<U8, kStep>>(at), Integers);
  }
  static OVERSPILL_ELEMENT Floats signed_bytes(const U8* at) {
    return floats((bytes(at) ^ 128U) - 128U);
  }
  static OVERSPILL_ELEMENT Integers nibbles(const U8* at) {
    return U32{load<U16>(at)} >> Integers{0, 4, 8, 12};
  }
  static OVERSPILL_ELEMENT Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static OVERSPILL_ELEMENT Integers words(const U8* at) {
    return __builtin_convertvector(load<Vector<U16, kStep>>(at), Integers);
  }
  static OVERSPILL_ELEMENT float half(const U8* at) {
    return element::Float16::widen(load<U16>(at));
  }
  static OVERSPILL_ELEMENT Floats halves(const U8* at) {
    return Floats{half(at), half(at + 2), half(at + 4), half(at + 6)};
  }
  static OVERSPILL_ELEMENT Floats exact_product_less(Floats values, float factor, float less) {
    return values * factor - less;
  }
  static OVERSPILL_ELEMENT auto map(auto function) {
    Vector<float, 16> table;
    OVERSPILL_UNROLL
    for (U32 first = 0; first < 16; first += kStep) {
      const Floats part = function(Integers{0, 1, 2, 3} + first);
      __builtin_memcpy(reinterpret_cast<float*>(&table) + first, &part, sizeof(part));
    }
    return [table](Integers codes) {
      codes &= 15U;
      return Floats{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
    };
  }
  static OVERSPILL_ELEMENT auto cheap_map(auto function) { return untabulated(function); }
#endif
};

}  // namespace overspill::OVERSPILL_TARGET
