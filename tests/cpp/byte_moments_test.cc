#include "kernels/byte_moments.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "optim/updater.h"

namespace overspill::byte_moments_test {
namespace {

using element::BFloat16;
using element::kGroupThreads;
using element::kMomentGroup;
using element::U16;
using element::U32;
using element::U8;

constexpr std::size_t kElements = 5003;
constexpr std::size_t kCodeBytes = moment_bytes_for(kElements, DType::kByte);

// Over about 30 octaves, so that every kind of code is used.
std::vector<U16> random_values(unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<U16> values(kElements);
  for (U16& value : values)
    value = BFloat16::narrow(normal(random) * std::exp2(5 * normal(random)));
  return values;
}

struct State {
  std::vector<U16> weight = random_values(0);
  std::vector<short> extra = std::vector<short>(kElements, -1);
  std::vector<U8> first = std::vector<U8>(kCodeBytes, 0xff);
  std::vector<U8> second = first;

  bool operator==(const State&) const = default;

  AdamWArgs arguments(int step, const std::vector<U16>& gradient) {
    AdamWArgs args = adamw_coefficients({.step = step}, 1, true);
    args.weight = weight.data();
    args.gradient = gradient.data();
    args.extra = extra.data();
    args.exp_avg = first.data();
    args.exp_avg_sq = second.data();
    args.elements = kElements;
    args.moments = element::MomentsType::kByte;
    args.noise_position = noise_position(7, step);
    return args;
  }
};

// The warp's two maxima come from a first run on a copy. Thread 0 writes the exponents, so it is
// last.
void update_as_the_gpu(State& state, int step, const std::vector<U16>& gradient) {
  State trial = state;
  for (std::size_t group = 0; group * kMomentGroup < kElements; ++group) {
    std::array<short, 2> highest{};
    for (State* each : {&trial, &state}) {
      for (U32 thread = kGroupThreads; thread-- > 0;) {
        std::size_t call = 0;
        element::adamw_thread<BFloat16>(each->arguments(step, gradient), group, thread,
                                        [&](short level) {
                                          short& most = highest.at(call++);
                                          return most = std::max(most, level);
                                        });
      }
    }
  }
}

TEST(ByteMoments, EveryTargetAndTheGpuGiveTheSameBits) {
  State expected;
  for (int step = 1; step <= 5; ++step) update_as_the_gpu(expected, step, random_values(step));
  for (const CpuKernels* kernels : supported_cpu_kernels()) {
    State state;
    for (int step = 1; step <= 5; ++step) {
      const std::vector<U16> gradient = random_values(step);
      const AdamWArgs args = state.arguments(step, gradient);
      kernels->adamw(DType::kBFloat16, args, std::size_t{7} * kMomentGroup, kElements);
      kernels->adamw(DType::kBFloat16, args, 0, std::size_t{7} * kMomentGroup);
    }
    EXPECT_TRUE(state == expected) << kernels->name;
  }
}

TEST(ByteMoments, EncodingUndoesDecoding) {
  State state;
  for (int step = 1; step <= 3; ++step) update_as_the_gpu(state, step, random_values(step));
  for (const CpuKernels* kernels : supported_cpu_kernels()) {
    for (const Field field : {Field::kExpAvg, Field::kExpAvgSq}) {
      const std::vector<U8>& codes = field == Field::kExpAvg ? state.first : state.second;
      std::vector<U16> values(kElements);
      std::vector<U8> again(kCodeBytes);
      kernels->decode_moment(field, codes.data(), kElements, values.data());
      kernels->encode_moment(field, values.data(), kElements, again.data());
      EXPECT_EQ(again, codes) << kernels->name;
    }
  }
}

TEST(ByteMoments, TheLargestOfAGroupKeepsFiveBitsAtAnyExponent) {
  const CpuKernels& kernels = select_cpu_kernels();
  for (const Field field : {Field::kExpAvg, Field::kExpAvgSq}) {
    const auto through = [&](U16 value) {
      std::array<U8, element::kMomentGroupBytes> codes{};
      kernels.encode_moment(field, &value, 1, codes.data());
      kernels.decode_moment(field, codes.data(), 1, &value);
      return value;
    };
    for (U16 bits = 0x0800; bits <= 0x7f80; ++bits) ASSERT_EQ(through(bits), (bits + 4) & ~7);
    EXPECT_EQ(through(0), 0);
    EXPECT_TRUE(std::isnan(BFloat16::widen(through(0xffff))));
  }
}

TEST(ByteMoments, AChunkFitsItsBufferAndWastesLittleOfAHugePage) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    StateLayout layout{kGiB, dtype, DType::kByte};
    for (std::size_t room = kPageBytes; room <= 2 * kMiB; room += kPageBytes) {
      layout.chunk_elements = StateLayout::chunk_elements_for(room, DType::kByte);
      ASSERT_LE(layout.bytes(0) + 2 * layout.chunk_elements * size_of(dtype),
                room * kUpdateBytesPerElement);
    }
    EXPECT_LT(round_up(layout.bytes(0), 2 * kMiB), layout.bytes(0) + layout.bytes(0) / 32);
  }
}

}  // namespace
}  // namespace overspill::byte_moments_test
