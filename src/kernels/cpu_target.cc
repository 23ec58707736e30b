// Compiled once for each instruction set, with OVERSPILL_TARGET naming it. Avoid inline library
// functions here: the linker could pick this file's copy for a processor that cannot run it.

#include "kernels/byte_moments.h"
#include "kernels/cpu_attention.h"
#include "kernels/cpu_kernels.h"
#include "kernels/neurons.h"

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

using element::kMomentGroup;
using element::kMomentGroupBytes;
using element::U16;
using element::U32;
using element::U8;
using Group = element::Array<U16, kMomentGroup>;

template <typename Moment>
OVERSPILL_ELEMENT void decode_group(const U8* __restrict codes, U16* __restrict values) {
  const U8 exponent = codes[kMomentGroup];
  OVERSPILL_VECTORIZE
  for (U32 lane = 0; lane < kMomentGroup; ++lane) {
    values[lane] = Moment::decode(codes[lane], exponent);
  }
}

template <typename Moment>
OVERSPILL_ELEMENT void encode_group(const U16* __restrict values, short noise,
                                    U8* __restrict codes) {
  short highest = 0;
  OVERSPILL_VECTORIZE
  for (U32 lane = 0; lane < kMomentGroup; ++lane) {
    highest = Moment::larger(highest, Moment::level_of(values[lane]));
  }
  const U8 exponent = codes[kMomentGroup] = Moment::exponent_for(highest);
  OVERSPILL_VECTORIZE
  for (U32 lane = 0; lane < kMomentGroup; ++lane) {
    codes[lane] = Moment::encode(values[lane], exponent, noise);
  }
}

// Each stage takes several groups, so that the processor has other work while one waits.
template <typename Format>
void adamw_groups(const AdamWArgs args, std::size_t begin, std::size_t end) {
  using First = element::FirstByteMoment;
  using Second = element::SecondByteMoment;
  constexpr U32 kRun = 4 * kMomentGroup;
  alignas(kCacheLineBytes) element::Array<U16, kRun> first;
  alignas(kCacheLineBytes) element::Array<U16, kRun> second;
  for (; begin < end; begin += kRun) {
    const std::size_t count = end - begin < kRun ? end - begin : kRun;
    const auto codes = [&](void* moment, std::size_t at) {
      return static_cast<U8*>(moment) + (begin + at) / kMomentGroup * kMomentGroupBytes;
    };
    OVERSPILL_VECTORIZE
    for (std::size_t at = 0; at < count; at += kMomentGroup) {
      decode_group<First>(codes(args.exp_avg, at), &first[at]);
      decode_group<Second>(codes(args.exp_avg_sq, at), &second[at]);
    }
    U32 fine = element::fine_noise(args, begin);
    // NOLINTNEXTLINE(readability-redundant-parentheses): they are OpenMP's.
#pragma omp simd linear(fine : element::kNoiseStride)
    for (std::size_t i = 0; i < count; ++i) {
      element::adamw_decoded<Format>(args, begin + i, fine, first[i], second[i]);
      fine += element::kNoiseStride;
    }
    for (std::size_t i = count; i < kRun; ++i) first[i] = second[i] = 0;
    OVERSPILL_VECTORIZE
    for (std::size_t at = 0; at < count; at += kMomentGroup) {
      const auto noise = element::coarse_noise(args, (begin + at) / kMomentGroup);
      encode_group<First>(&first[at], noise.first, codes(args.exp_avg, at));
      encode_group<Second>(&second[at], noise.second, codes(args.exp_avg_sq, at));
    }
  }
}

template <typename Moment>
void encode_loop(const U16* values, std::size_t elements, U8* codes) {
  constexpr U32 kHalf = 1U << 18;
  for (std::size_t at = 0; at < elements; at += kMomentGroup, codes += kMomentGroupBytes) {
    Group group{};
    for (U32 lane = 0; lane < kMomentGroup && at + lane < elements; ++lane) {
      group[lane] = element::with_noise(element::BFloat16::widen(values[at + lane]), kHalf);
    }
    encode_group<Moment>(group.values, 2, codes);
  }
}

template <typename Moment>
void decode_loop(const U8* codes, std::size_t elements, U16* values) {
  for (std::size_t at = 0; at < elements; at += kMomentGroup, codes += kMomentGroupBytes) {
    Group group;
    decode_group<Moment>(codes, group.values);
    const std::size_t count = elements - at < kMomentGroup ? elements - at : kMomentGroup;
    __builtin_memcpy(values + at, &group, count * sizeof(U16));
  }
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
    using element::LongMoment;
    using element::MomentsType;
    const auto loop = args.moments == MomentsType::kByte ? adamw_groups<Format>
                      : args.moments == MomentsType::kShort
                          ? adamw_loop<Format, element::ShortMoment>
                          : adamw_loop<Format, LongMoment>;
    loop(args, begin, end);
  });
}

void encode_moment(Field field, const void* values, std::size_t elements, void* codes) {
  const auto loop = field == Field::kExpAvg ? encode_loop<element::FirstByteMoment>
                                            : encode_loop<element::SecondByteMoment>;
  loop(static_cast<const U16*>(values), elements, static_cast<U8*>(codes));
}

void decode_moment(Field field, const void* codes, std::size_t elements, void* values) {
  const auto loop = field == Field::kExpAvg ? decode_loop<element::FirstByteMoment>
                                            : decode_loop<element::SecondByteMoment>;
  loop(static_cast<const U8*>(codes), elements, static_cast<U16*>(values));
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

template <typename Total>
void add_scaled(DType dtype, const void* weights, float factor, Total* totals, std::size_t elements,
                const void* upcoming) {
  with_format(dtype, [=]<typename Format>(Format) {
    for (std::size_t i = 0; i < elements; i += kLanes) prefetch<Format>(upcoming, i);
    const auto* stored = static_cast<const typename Format::Stored*>(weights);
#pragma omp simd
    for (std::size_t i = 0; i < elements; ++i) {
      if constexpr (sizeof(Total) == sizeof(double)) {
        totals[i] += element::exact_term(factor, Format::widen(stored[i]));
      } else {
        totals[i] += factor * Format::widen(stored[i]);
      }
    }
  });
}

}  // namespace

extern const RowKernels kRowKernels[];  // NOLINT(modernize-avoid-c-arrays)
extern const CpuKernels kKernels{OVERSPILL_NAME(OVERSPILL_TARGET),
                                 adamw,
                                 encode_moment,
                                 decode_moment,
                                 accumulate,
                                 convert,
                                 dot,
                                 add_scaled<float>,
                                 add_scaled<double>,
                                 attention::attend,
                                 kRowKernels};

}  // namespace overspill::OVERSPILL_TARGET
