#pragma once

// The basis of code that is compiled for every CPU target and for the GPU. Such code includes
// nothing from the standard library, which NVRTC lacks.

#ifdef __CUDACC__
#define OVERSPILL_ELEMENT __device__ __forceinline__
#define OVERSPILL_UNROLL _Pragma("unroll")
#else
// Always inlined: the linker must never share one target's copy with another target.
#define OVERSPILL_ELEMENT __attribute__((always_inline)) inline
#define OVERSPILL_UNROLL _Pragma("GCC unroll 32")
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

// Little-endian, at any alignment.
OVERSPILL_ELEMENT U16 load_u16(const U8* at) { return static_cast<U16>(at[0] | at[1] << 8); }
OVERSPILL_ELEMENT U32 load_u32(const U8* at) { return load_u16(at) | U32{load_u16(at + 2)} << 16; }
OVERSPILL_ELEMENT U64 load_u64(const U8* at) { return load_u32(at) | U64{load_u32(at + 4)} << 32; }

}  // namespace overspill::element
