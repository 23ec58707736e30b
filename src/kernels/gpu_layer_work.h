#pragma once

// The GPU's side of layer_work.h.

#include "kernels/attention.h"
#include "kernels/fused.h"
#include "kernels/ports.h"
#include "kernels/together.h"

namespace overspill::element {

// In the order of PyTorch's reduction: four sums in each lane, and then halves of the lanes.
template <typename Format>
__device__ __forceinline__ float mean_square(const FusedArgs& args, const FusedRow<Format>& row) {
  __shared__ float sums[kMostLanes];
  const U32 lane_step = args.sums_neighbours ? 4 : 1;
  const U32 sum_step = args.sums_neighbours ? 1 : args.lanes;
  for (U32 lane = threadIdx.x; lane < args.lanes; lane += blockDim.x) {
    float own[4] = {};
#pragma unroll 4
    for (U32 first = lane * lane_step; first < args.width; first += 4 * args.lanes) {
#pragma unroll
      for (U32 k = 0; k < 4; ++k) {
        // Without a branch, so that all the loads start together.
        const float square = row.square(min(first + k * sum_step, args.width - 1));
        own[k] += first + k * sum_step < args.width ? square : 0;
      }
    }
    sums[lane] = own[0] + own[1] + own[2] + own[3];
  }
  for (U32 half = args.lanes / 2; half > 0; half /= 2) {
    __syncthreads();
    for (U32 lane = threadIdx.x; lane < half; lane += blockDim.x) sums[lane] += sums[lane + half];
  }
  __syncthreads();
  const float rows = args.rows();
  return sums[0] * (rows / (rows * args.width));
}

// Several values are made before any is stored, or each load would wait for the store before it.
template <typename Stored, typename Make>
__device__ __forceinline__ void fill(Stored* output, U32 width, const Make& make) {
  constexpr U32 kAtOnce = 8;
  for (U32 first = threadIdx.x; first < width; first += kAtOnce * blockDim.x) {
    Stored values[kAtOnce];
#pragma unroll
    for (U32 k = 0; k < kAtOnce; ++k) values[k] = make(min(first + k * blockDim.x, width - 1));
#pragma unroll
    for (U32 k = 0; k < kAtOnce; ++k) {
      if (first + k * blockDim.x < width) output[first + k * blockDim.x] = values[k];
    }
  }
}

// A block takes one row, or for a gate one stretch of a row.
template <typename Format>
__device__ __forceinline__ void run_chain(const Together<FusedArgs>& together) {
  const U32 call = together.call_of(blockIdx.x);
  const U32 block = blockIdx.x - together.first_blocks[call];
  const FusedArgs& args = together.calls[call];
  if (args.chain == Chain::kGate) {
    const U32 stretches = (args.width + blockDim.x - 1) / blockDim.x;
    const FusedRow<Format> row(args, block / stretches);
    const U32 i = block % stretches * blockDim.x + threadIdx.x;
    if (i >= args.width) return;
    const float gate = Format::widen(row.first[i]);
    const float activated = row.rounded(gate / (1.0F + expf(-gate)));
    row.output[i] = Format::narrow(activated * Format::widen(row.second[i]));
    return;
  }
  const FusedRow<Format> row(args, block);
  if (args.chain == Chain::kAddScaled) {
    fill(row.output, args.width, [&](U32 i) { return row.scaled_sum(i, args.factor); });
    return;
  }
  if (args.chain == Chain::kRotate) {
    for (U32 i = threadIdx.x; i < args.width / 2; i += blockDim.x) row.rotate(i, args.width / 2);
    return;
  }
  const auto* means = static_cast<const float*>(args.operands[2]);
  const float mean = means != nullptr ? means[block] : mean_square(args, row);
  const float scale = rsqrtf(mean + args.epsilon);
  fill(row.output, args.width, [&](U32 i) { return row.normalized(args, i, scale); });
}

template <typename Format>
__device__ __forceinline__ void attend_in_block(const AttentionArgs& args) {
  __shared__ AttentionScratch shared;
  attend<Format>(args, blockIdx.x, shared, [](const auto& phase) {
    phase(threadIdx.x);
    __syncthreads();
  });
}

#define OVERSPILL_LAYER_KERNELS(Format)                                                            \
  extern "C" __global__ void fused##Format(Together<FusedArgs> args) { run_chain<Format>(args); }  \
  extern "C" __global__ void attend##Format(AttentionArgs args) { attend_in_block<Format>(args); } \
  extern "C" __global__ void join##Format(AttentionArgs args) {                                    \
    join_stretches<Format>(args, blockIdx.x, threadIdx.x);                                         \
  }

OVERSPILL_LAYER_KERNELS(Float32)
OVERSPILL_LAYER_KERNELS(BFloat16)
OVERSPILL_LAYER_KERNELS(Float16)

extern "C" __global__ void ports(PortArgs args) {
  pass_ports(args, blockIdx.x, threadIdx.x, blockDim.x);
}

}  // namespace overspill::element
