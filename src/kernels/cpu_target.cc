// Compiled once for each instruction set, with OVERSPILL_TARGET naming it. Avoid inline library
// functions here: the linker could pick this file's copy for a processor that cannot run it.

#include "kernels/cpu_attention.h"
#include "kernels/cpu_kernels.h"

#define OVERSPILL_TEXT(name) #name
#define OVERSPILL_NAME(name) OVERSPILL_TEXT(name)

namespace overspill::OVERSPILL_TARGET {
namespace {

// Squares and products are summed in this many fp32 lanes whatever the vector width, a run at a
// time.
constexpr std::size_t kLanes = 32;
constexpr std::size_t kRunElements = 32 * kLanes;
constexpr std::size_t kCacheLineBytes = 64;

template <typename Visit>
auto with_format(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) return visit(element::BFloat16{});
  if (dtype == DType::kFloat16) return visit(element::Float16{});
  return visit(element::Float32{});
}

// Arguments come by value, so that the compiler knows that no store changes them.
template <typename Format, typename Moment>
void adamw_loop(const AdamWArgs args, std::size_t begin, std::size_t end) {
#pragma omp simd
  for (std::size_t i = begin; i < end; ++i) element::adamw<Format, Moment>(args, i);
}

template <typename Format, bool kHasTotal, bool kHasAddend>
double accumulate_run(const AccumulateArgs args, std::size_t begin, std::size_t end) {
  float squares[kLanes] = {};  // NOLINT(modernize-avoid-c-arrays): see the top of the file.
  std::size_t i = begin;
  for (; i + kLanes <= end; i += kLanes) {
#pragma omp simd
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      const float value = element::accumulate<Format, kHasTotal, kHasAddend>(args, i + lane);
      squares[lane] += value * value;
    }
  }
  for (std::size_t lane = 0; i + lane < end; ++lane) {
    const float value = element::accumulate<Format, kHasTotal, kHasAddend>(args, i + lane);
    squares[lane] += value * value;
  }
  double sum = 0;
  for (const float square : squares) sum += square;
  return sum;
}

template <typename To, typename From>
void convert_loop(void* to, const void* from, std::size_t elements) {
#pragma omp simd
  for (std::size_t i = 0; i < elements; ++i) {
    using Unaligned __attribute__((aligned(1), may_alias)) = typename From::Stored;
    static_cast<typename To::Stored*>(to)[i] =
        To::narrow(From::widen(static_cast<const Unaligned*>(from)[i]));
  }
}

// One for each lane, from `first` on, into the second-level cache.
template <typename Format>
void prefetch(const void* values, std::size_t first) {
  constexpr std::size_t kBytes = sizeof(typename Format::Stored);
  for (std::size_t at = 0; at < kLanes * kBytes; at += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(values) + first * kBytes + at, 0, 2);
  }
}

template <typename Format>
float dot_loop(const typename Format::Stored* weights, const float* inputs, std::size_t elements,
               const void* upcoming) {
  float sums[kLanes] = {};  // NOLINT(modernize-avoid-c-arrays): see the top of the file.
  std::size_t i = 0;
  for (; i + kLanes <= elements; i += kLanes) {
    prefetch<Format>(upcoming, i);
#pragma omp simd
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      sums[lane] += Format::widen(weights[i + lane]) * inputs[i + lane];
    }
  }
  float rest = 0;
  for (; i < elements; ++i) rest += Format::widen(weights[i]) * inputs[i];
  for (std::size_t half = kLanes / 2; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0] + rest;
}

void adamw(DType dtype, const AdamWArgs& args, std::size_t begin, std::size_t end) {
  with_format(dtype, [&]<typename Format>(Format) {
    if (args.short_moments) return adamw_loop<Format, element::ShortMoment>(args, begin, end);
    adamw_loop<Format, element::LongMoment>(args, begin, end);
  });
}

double accumulate(DType dtype, const AccumulateArgs& args, std::size_t begin, std::size_t end) {
  return with_format(dtype, [&]<typename Format>(Format) {
    return element::with_terms(args, [&]<bool kHasTotal, bool kHasAddend>() {
      double sum = 0;
      for (std::size_t run = begin; run < end; run += kRunElements) {
        const std::size_t stop = end - run < kRunElements ? end : run + kRunElements;
        sum += accumulate_run<Format, kHasTotal, kHasAddend>(args, run, stop);
      }
      return sum;
    });
  });
}

void convert(DType to_dtype, void* to, DType from_dtype, const void* from, std::size_t elements) {
  with_format(to_dtype, [&]<typename To>(To) {
    with_format(from_dtype,
                [&]<typename From>(From) { convert_loop<To, From>(to, from, elements); });
  });
}

float dot(DType dtype, const void* weights, const float* inputs, std::size_t elements,
          const void* upcoming) {
  return with_format(dtype, [&]<typename Format>(Format) {
    return dot_loop<Format>(static_cast<const typename Format::Stored*>(weights), inputs, elements,
                            upcoming);
  });
}

void add_scaled(DType dtype, const void* weights, float factor, float* totals, std::size_t elements,
                const void* upcoming) {
  with_format(dtype, [=]<typename Format>(Format) {
    for (std::size_t i = 0; i < elements; i += kLanes) prefetch<Format>(upcoming, i);
    const auto* stored = static_cast<const typename Format::Stored*>(weights);
#pragma omp simd
    for (std::size_t i = 0; i < elements; ++i) totals[i] += factor * Format::widen(stored[i]);
  });
}

}  // namespace

extern const RowKernels kRowKernels[];  // NOLINT(modernize-avoid-c-arrays)
extern const CpuKernels kKernels{OVERSPILL_NAME(OVERSPILL_TARGET),
                                 adamw,
                                 accumulate,
                                 convert,
                                 dot,
                                 add_scaled,
                                 attention::attend,
                                 kRowKernels};

}  // namespace overspill::OVERSPILL_TARGET
