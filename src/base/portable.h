#pragma once

// The basis of code that is compiled for every CPU target and for the GPU. Such code includes
// nothing from the standard library, which NVRTC lacks.

#ifdef __CUDACC__
#define OVERSPILL_ELEMENT __device__ __forceinline__
#define OVERSPILL_UNROLL _Pragma("unroll")
#define OVERSPILL_VECTORIZE _Pragma("unroll")
#define OVERSPILL_DO_NOT_UNROLL _Pragma("unroll 1")
#define OVERSPILL_TABLE __device__ const
#else
// Always inlined: the linker must never share one target's copy with another target.
#define OVERSPILL_ELEMENT __attribute__((always_inline)) inline
#define OVERSPILL_UNROLL _Pragma("GCC unroll 32")
// A short loop that GCC would otherwise unroll before it looks for vectors.
#define OVERSPILL_VECTORIZE _Pragma("GCC unroll 1")
#define OVERSPILL_DO_NOT_UNROLL
// A constant that a variable may index.
#define OVERSPILL_TABLE inline constexpr
#endif

namespace overspill::element {

using U8 = unsigned char;
using U16 = unsigned short;
using U32 = unsigned int;
using U64 = unsigned long long;

#ifdef __CUDACC__
OVERSPILL_ELEMENT U32 bits_of(float value) { return __float_as_uint(value); }
OVERSPILL_ELEMENT float float_of(U32 bits) { return __uint_as_float(bits); }
#else
OVERSPILL_ELEMENT U32 bits_of(float value) { return __builtin_bit_cast(U32, value); }
OVERSPILL_ELEMENT float float_of(U32 bits) { return __builtin_bit_cast(float, bits); }
#endif

template <typename Value, U32 kCount>
struct Array {
  Value values[kCount];  // NOLINT(modernize-avoid-c-arrays): it stands for std::array.

  OVERSPILL_ELEMENT Value& operator[](U64 index) { return values[index]; }
  OVERSPILL_ELEMENT const Value& operator[](U64 index) const { return values[index]; }
};

}  // namespace overspill::element
