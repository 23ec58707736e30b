// Compiled to PTX by NVRTC when the library is built. Blocks must have kThreads threads.

#include "kernels/element.h"

namespace overspill::element {

constexpr U32 kThreads = 256;
constexpr U32 kUnroll = 8;

// Calls `visit` for this thread's share of the elements, neighbouring threads on neighbours.
template <typename Visit>
__device__ void for_each_element(U64 elements, const Visit& visit) {
  const U64 stride = U64{gridDim.x} * kThreads;
#pragma unroll kUnroll
  for (U64 i = U64{blockIdx.x} * kThreads + threadIdx.x; i < elements; i += stride) visit(i);
}

template <typename Format>
__device__ void adamw_grid(const AdamWArgs& args) {
  if (args.short_moments) {
    for_each_element(args.elements, [&](U64 i) { adamw<Format, ShortMoment>(args, i); });
  } else {
    for_each_element(args.elements, [&](U64 i) { adamw<Format, LongMoment>(args, i); });
  }
}

// Writes each block's sum of squares to `block_sums`. No atomics, so the sum is repeatable.
template <typename Format>
__device__ void accumulate_grid(const AccumulateArgs& args, double* block_sums) {
  __shared__ double sums[kThreads];
  sums[threadIdx.x] = with_terms(args, [&]<bool kHasTotal, bool kHasAddend>() {
    float squares = 0;
    for_each_element(args.elements, [&](U64 i) {
      const float value = accumulate<Format, kHasTotal, kHasAddend>(args, i);
      squares += value * value;
    });
    return squares;
  });
  for (U32 half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sums[0];
}

#define OVERSPILL_KERNELS(Format)                                                          \
  extern "C" __global__ void adamw##Format(AdamWArgs args) { adamw_grid<Format>(args); }   \
  extern "C" __global__ void accumulate##Format(AccumulateArgs args, double* block_sums) { \
    accumulate_grid<Format>(args, block_sums);                                             \
  }

OVERSPILL_KERNELS(Float32)
OVERSPILL_KERNELS(BFloat16)
OVERSPILL_KERNELS(Float16)

}  // namespace overspill::element
