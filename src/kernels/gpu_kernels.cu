// Compiled to PTX by NVRTC when the library is built. Blocks must have kThreads threads.

#include "kernels/byte_moments.h"
#include "kernels/copies.h"
#include "kernels/element.h"
#include "kernels/gate.h"
#include "kernels/gpu_layer_work.h"
#include "kernels/gpu_mailbox.cu"
#include "kernels/gpu_row_threads.h"
#include "kernels/loss.h"
#include "kernels/neurons.h"

namespace overspill::element {

constexpr U32 kThreads = kBlockThreads;
constexpr U32 kUnroll = 8;

// Calls `visit` for this thread's share of the elements, neighbouring threads on neighbours.
template <typename Visit>
__device__ void for_each_element(U64 elements, const Visit& visit) {
  const U64 stride = U64{gridDim.x} * kThreads;
#pragma unroll kUnroll
  for (U64 i = U64{blockIdx.x} * kThreads + threadIdx.x; i < elements; i += stride) visit(i);
}

__device__ short highest_in_warp(int level) {
#pragma unroll
  for (U32 half = kWarpThreads / 2; half > 0; half /= 2) {
    level = max(level, __shfl_xor_sync(0xffffffffU, level, half));
  }
  return static_cast<short>(level);
}

template <typename Format>
__device__ void adamw_grid(const AdamWArgs& args) {
  if (args.moments == MomentsType::kByte) {
    static_assert(kGroupThreads == kWarpThreads);
    constexpr U32 kWarps = kThreads / kWarpThreads;
    for (U64 group = U64{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
         group * kMomentGroup < args.elements; group += U64{gridDim.x} * kWarps) {
      adamw_thread<Format>(args, group, threadIdx.x % kWarpThreads,
                           [](short level) { return highest_in_warp(level); });
    }
  } else if (args.moments == MomentsType::kShort) {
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

// The sum of exp(value - largest) over some values. Starting above -inf keeps masked logits from
// making a NaN.
struct ExpSum {
  float largest = -3.402823466e38F;
  float sum = 0;

  __device__ void raise_to(float value) {
    if (value <= largest) return;
    sum *= expf(largest - value);
    largest = value;
  }
};

// A block takes one row. Each thread loads several logits at a time, to keep memory busy.
template <typename Format>
__device__ void normalize_row(const SoftmaxArgs& args) {
  const auto* row =
      static_cast<const typename Format::Stored*>(args.logits) + blockIdx.x * args.columns;
  ExpSum own;
  for (U64 first = threadIdx.x; first < args.columns; first += kUnroll * kThreads) {
    float values[kUnroll];
    float largest = own.largest;
#pragma unroll
    for (U32 k = 0; k < kUnroll; ++k) {
      const U64 i = first + k * kThreads;
      values[k] = i < args.columns ? Format::widen(row[i]) : float_of(0xff800000U);
      largest = fmaxf(largest, values[k]);
    }
    own.raise_to(largest);
#pragma unroll
    for (U32 k = 0; k < kUnroll; ++k) own.sum += expf(values[k] - own.largest);
  }

  __shared__ float largests[kThreads];
  __shared__ float sums[kThreads];
  for (U32 half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
      largests[threadIdx.x] = own.largest;
      sums[threadIdx.x] = own.sum;
    }
    __syncthreads();
    if (threadIdx.x < half) {
      own.raise_to(largests[threadIdx.x + half]);
      own.sum += sums[threadIdx.x + half] * expf(largests[threadIdx.x + half] - own.largest);
    }
  }
  if (threadIdx.x > 0) return;
  args.normalizers[2 * U64{blockIdx.x}] = own.largest;
  args.normalizers[2 * U64{blockIdx.x} + 1] = logf(own.sum);
}

template <typename Format>
__device__ void differentiate_row(const SoftmaxArgs& args) {
  const U64 row = blockIdx.x;
  const auto* logits =
      static_cast<const typename Format::Stored*>(args.logits) + row * args.columns;
  auto* gradient = static_cast<typename Format::Stored*>(args.gradient) + row * args.columns;
  const float largest = args.normalizers[2 * row];
  const float log_sum = args.normalizers[2 * row + 1];
  const float scale = args.scales[row];
  const auto target = static_cast<U64>(args.targets[row]);
  for (U64 first = threadIdx.x; first < args.columns; first += kUnroll * kThreads) {
    float values[kUnroll];
#pragma unroll
    for (U32 k = 0; k < kUnroll; ++k) {
      const U64 i = first + k * kThreads;
      values[k] = i < args.columns ? Format::widen(logits[i]) : 0;
    }
#pragma unroll
    for (U32 k = 0; k < kUnroll; ++k) {
      const U64 i = first + k * kThreads;
      const float share = expf(values[k] - largest - log_sum) * scale;
      if (i < args.columns) gradient[i] = Format::narrow(i == target ? share - scale : share);
    }
  }
}

template <typename Format>
__device__ __forceinline__ void gate_rows(const GateArgs& args) {
  static_assert(kGateLanes == kWarpThreads);
  const U64 row = (U64{blockIdx.x} * kThreads + threadIdx.x) / kGateLanes;
  if (row >= args.rows) return;
  float of_factor = gate_lane<Format>(args, row, threadIdx.x % kGateLanes);
  if (args.factor_gradients == nullptr) return;
#pragma unroll
  for (U32 half = kGateLanes / 2; half > 0; half /= 2) {
    of_factor += __shfl_xor_sync(0xffffffffU, of_factor, half);
  }
  if (threadIdx.x % kGateLanes > 0) return;
  static_cast<typename Format::Stored*>(args.factor_gradients)[row] = Format::narrow(of_factor);
}

// By a whole warp, in the order of the host's `dot`.
template <typename Format>
__device__ float warp_dot(const typename Format::Stored* weights, const float* inputs, U32 width) {
  const U32 whole = width - width % kWarpThreads;
  float sum = 0;
#pragma unroll kUnroll
  for (U32 i = threadIdx.x % kWarpThreads; i < whole; i += kWarpThreads) {
    sum += Format::widen(weights[i]) * inputs[i];
  }
  float rest = 0;
  for (U32 i = whole; i < width; ++i) rest += Format::widen(weights[i]) * inputs[i];
#pragma unroll
  for (U32 half = kWarpThreads / 2; half > 0; half /= 2) {
    sum += __shfl_xor_sync(0xffffffffU, sum, half);
  }
  return sum + rest;
}

__device__ void add_atomically(double* total, double term) {
#if __CUDA_ARCH__ >= 600
  atomicAdd(total, term);
#else
  auto* bits = reinterpret_cast<unsigned long long*>(total);
  for (unsigned long long now = *bits, before = ~now; now != before;) {
    before = now;
    now = atomicCAS(bits, before, __double_as_longlong(__longlong_as_double(before) + term));
  }
#endif
}

// A warp takes one neuron for one token at a time.
template <typename Format>
__device__ __forceinline__ void add_neurons(const NeuronArgs& args) {
  constexpr U32 kWarps = kThreads / kWarpThreads;
  const bool is_listed = args.listed != nullptr;
  const U32 count = is_listed ? *args.listed_count : args.count;
  for (U64 task = U64{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
       task < U64{count} * args.tokens; task += U64{gridDim.x} * kWarps) {
    const U32 entry = task % count;
    const U64 token = task / count;
    const U32 neuron = is_listed ? fresh(&args.listed[entry].index) : args.neurons[entry];
    const auto* record = reinterpret_cast<const typename Format::Stored*>(
        is_listed ? fresh(reinterpret_cast<const U64*>(&args.listed[entry].record))
                  : reinterpret_cast<U64>(args.records[entry]));
    const float score = args.scores[token * args.layer_neurons + neuron];
    const float factor = factor_of(args, neuron, score, [&](U32 vector) {
      return warp_dot<Format>(record + vector * args.width, args.inputs + token * args.width,
                              args.width);
    });
    if (factor == 0) continue;
    const auto* weights = record + last_vector(args) * args.width;
    double* totals = static_cast<double*>(args.outputs) + token * args.width;
    // Each load would otherwise wait for the addition before it.
    for (U32 first = threadIdx.x % kWarpThreads; first < args.width;
         first += kUnroll * kWarpThreads) {
      float values[kUnroll];
#pragma unroll
      for (U32 k = 0; k < kUnroll; ++k) {
        values[k] = Format::widen(weights[min(first + k * kWarpThreads, args.width - 1)]);
      }
#pragma unroll
      for (U32 k = 0; k < kUnroll; ++k) {
        const U32 i = first + k * kWarpThreads;
        if (i < args.width) add_atomically(totals + i, exact_term(factor, values[k]));
      }
    }
  }
}

template <typename Format>
__device__ __forceinline__ void multiply_rows(const Together<ProductArgs>& together) {
  using Product = WarpProduct<Format>;
  const U32 lane = threadIdx.x % kWarpThreads;
  const U32 call = together.call_of(blockIdx.x);
  const U32 block = blockIdx.x - together.first_blocks[call];
  const WarpTask task =
      task_of(together.calls[call], block * (kThreads / kWarpThreads) + threadIdx.x / kWarpThreads);
  if (task.band.rows == 0) return;
  typename Product::Sums sums = Product::sums(task, lane);
#pragma unroll
  for (U32 half = Product::kRowThreads / 2; half > 0; half /= 2) {
#pragma unroll
    for (U32 i = 0; i < Product::kSums; ++i) sums[i] += __shfl_xor_sync(0xffffffffU, sums[i], half);
  }
  Product::finish(task, lane, sums);
}

extern "C" __global__ void copy_words(CopyArgs args) {
  static_assert(sizeof(uint4) == kCopyWordBytes);
  const SmallCopy copy = args.copies[blockIdx.x];
  auto* __restrict__ to = reinterpret_cast<uint4*>(copy.to);
  const auto* __restrict__ from = reinterpret_cast<const uint4*>(copy.from);
  for (U32 i = threadIdx.x; i < copy.words; i += kThreads) to[i] = from[i];
}

#define OVERSPILL_KERNELS(Format)                                                                 \
  extern "C" __global__ void add##Format(NeuronArgs args) { add_neurons<Format>(args); }          \
  extern "C" __global__ void adamw##Format(AdamWArgs args) { adamw_grid<Format>(args); }          \
  extern "C" __global__ void gate##Format(GateArgs args) { gate_rows<Format>(args); }             \
  extern "C" __global__ void normalize##Format(SoftmaxArgs args) { normalize_row<Format>(args); } \
  extern "C" __global__ void differentiate##Format(SoftmaxArgs args) {                            \
    differentiate_row<Format>(args);                                                              \
  }                                                                                               \
  extern "C" __global__ void accumulate##Format(AccumulateArgs args, double* block_sums) {        \
    accumulate_grid<Format>(args, block_sums);                                                    \
  }

OVERSPILL_KERNELS(Float32)
OVERSPILL_KERNELS(BFloat16)
OVERSPILL_KERNELS(Float16)

// Two blocks to a multiprocessor leave a thread the registers to have many loads in flight.
#define OVERSPILL_ROW_KERNELS(Format)                          \
  extern "C" __global__ void decode##Format(DecodeArgs args) { \
    decode_thread<Format>(args, blockIdx.x, threadIdx.x);      \
  }                                                            \
  extern "C" __global__ void __launch_bounds__(kThreads, 2)    \
      multiply##Format(Together<ProductArgs> args) {           \
    multiply_rows<Format>(args);                               \
  }

OVERSPILL_FORMATS(OVERSPILL_ROW_KERNELS)

}  // namespace overspill::element
