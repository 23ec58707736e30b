#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "kernels/cpu_kernels.h"
#include "optim/updater.h"

namespace overspill::kernels_test {
namespace {

using element::BFloat16;
using element::Float16;
using element::U16;

constexpr std::size_t kElements = 5003;  // Leaves a tail on every vector width.

// The value of a finite 16-bit float, from its definition.
double value_of(unsigned bits, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const auto exponent = static_cast<int>((bits & 0x7fffU) >> fraction_bits);
  const double fraction = bits & ((1U << fraction_bits) - 1);
  const double magnitude = std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                      std::max(exponent, 1) - bias - fraction_bits);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

template <typename Format>
void check_every_value(int fraction_bits, unsigned infinity) {
  for (const unsigned sign : {0U, 0x8000U}) {
    for (unsigned bits = sign; bits < sign + infinity; ++bits) {
      const auto value = static_cast<float>(value_of(bits, fraction_bits));
      ASSERT_EQ(Format::widen(bits), value);
      ASSERT_EQ(Format::narrow(value), bits);
      const auto middle = static_cast<float>((value + value_of(bits + 1, fraction_bits)) / 2);
      ASSERT_EQ(Format::narrow(middle), bits + bits % 2) << "ties go to even";
      ASSERT_EQ(Format::narrow(std::nextafter(middle, 0.0F)), bits);
      ASSERT_EQ(Format::narrow(std::nextafter(middle, 2 * middle)), bits + 1);
    }
  }
  EXPECT_EQ(Format::widen(infinity), INFINITY);
  EXPECT_EQ(Format::narrow(INFINITY), infinity);
  for (const unsigned nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(Format::widen(Format::narrow(std::bit_cast<float>(nan)))));
    EXPECT_TRUE(std::isnan(Format::widen(Format::weight_of(std::bit_cast<float>(nan)))));
  }
}

TEST(Formats, EveryBFloat16ConvertsAndRounds) { check_every_value<BFloat16>(7, 0x7f80); }
TEST(Formats, EveryFloat16ConvertsAndRounds) { check_every_value<Float16>(10, 0x7c00); }

TEST(Formats, AMasterSurvivesBeingSplit) {
  for (unsigned high = 0; high < 0x10000; ++high) {
    for (const unsigned low : {0U, 1U, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
      const auto master = std::bit_cast<float>(high << 16 | low);
      if (std::isnan(master)) continue;
      const float joined =
          BFloat16::join(BFloat16::weight_of(master), BFloat16::extra_of(master), ~0U);
      ASSERT_EQ(std::bit_cast<unsigned>(joined), high << 16 | low);
    }
  }
}

TEST(Formats, StaleExtraBitsCannotSpoilAWeight) {
  EXPECT_EQ(BFloat16::join(0, -5, ~0U), 0);
  EXPECT_EQ(Float16::join(Float16::narrow(2), 1.0001F, ~0U), 2);
}

// Values in any of the formats, held as bits.
struct Values {
  Values(DType type, unsigned seed) : dtype(type), bits(kElements) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    std::vector<float> values(kElements);
    for (float& value : values) value = normal(random);
    supported_cpu_kernels().back()->convert(dtype, bits.data(), DType::kFloat32, values.data(),
                                            kElements);
  }

  [[nodiscard]] std::vector<float> widened() const {
    std::vector<float> values(kElements);
    supported_cpu_kernels().back()->convert(DType::kFloat32, values.data(), dtype, bits.data(),
                                            kElements);
    return values;
  }

  DType dtype;
  std::vector<std::uint32_t> bits;
};

class Kernels : public testing::TestWithParam<DType> {
 protected:
  static constexpr int kSteps = 5;
  static constexpr double kScale = 0.25;
  static AdamWStep step(int count) { return {.lr = 0.01, .weight_decay = 0.1, .step = count}; }

  struct Trained {
    Values weight;
    std::vector<std::uint32_t> extra;
  };

  static Trained train(const CpuKernels& kernels) {
    Trained result{{GetParam(), 0}, std::vector<std::uint32_t>(kElements, ~0U)};
    std::vector<float> first(kElements, NAN);
    std::vector<float> second(kElements, NAN);
    for (int count = 1; count <= kSteps; ++count) {
      const Values gradient(GetParam(), count);
      AdamWArgs args = adamw_coefficients(step(count), kScale, true);
      args.weight = result.weight.bits.data();
      args.gradient = gradient.bits.data();
      args.extra = result.extra.data();
      args.exp_avg = first.data();
      args.exp_avg_sq = second.data();
      kernels.adamw(GetParam(), args, 0, 1001);
      kernels.adamw(GetParam(), args, 1001, kElements);
    }
    return result;
  }

  static float master(const Trained& trained, std::size_t i) {
    const void* weights = trained.weight.bits.data();
    const void* extra = trained.extra.data();
    if (GetParam() == DType::kBFloat16) {
      return BFloat16::join(static_cast<const U16*>(weights)[i],
                            static_cast<const short*>(extra)[i], ~0U);
    }
    return static_cast<const float*>(GetParam() == DType::kFloat16 ? extra : weights)[i];
  }
};

TEST_P(Kernels, AdamWMatchesTheFormulaInDoublePrecision) {
  const auto start = Values(GetParam(), 0).widened();
  std::vector<double> weight(start.begin(), start.end());
  std::vector<double> first(kElements);
  std::vector<double> second(kElements);
  for (int count = 1; count <= kSteps; ++count) {
    const AdamWStep s = step(count);
    const auto gradient = Values(GetParam(), count).widened();
    for (std::size_t i = 0; i < kElements; ++i) {
      const double g = gradient[i] * kScale;
      first[i] = s.beta1 * first[i] + (1 - s.beta1) * g;
      second[i] = s.beta2 * second[i] + (1 - s.beta2) * g * g;
      const double denominator = std::sqrt(second[i] / (1 - std::pow(s.beta2, count))) + s.eps;
      weight[i] -= s.lr * (s.weight_decay * weight[i] +
                           first[i] / (1 - std::pow(s.beta1, count)) / denominator);
    }
  }
  const Trained trained = train(select_cpu_kernels());
  for (std::size_t i = 0; i < kElements; ++i) ASSERT_NEAR(master(trained, i), weight[i], 2e-6);
}

TEST_P(Kernels, AdamWGivesTheSameBitsOnEveryTarget) {
  const Trained expected = train(*supported_cpu_kernels().back());
  for (const CpuKernels* kernels : supported_cpu_kernels()) {
    const Trained actual = train(*kernels);
    EXPECT_EQ(actual.weight.bits, expected.weight.bits) << kernels->name;
    EXPECT_EQ(actual.extra, expected.extra) << kernels->name;
  }
}

TEST_P(Kernels, AccumulationAddsScalesAndMeasuresAlikeOnEveryTarget) {
  const Values addend(GetParam(), 2);
  const auto before = Values(GetParam(), 1).widened();
  const auto added = addend.widened();
  const double unit_roundoff = GetParam() == DType::kFloat32 ? 0x1p-24 : 0x1p-8;
  std::optional<double> first_sum;
  for (const CpuKernels* kernels : supported_cpu_kernels()) {
    Values total(GetParam(), 1);
    const AccumulateArgs args{total.bits.data(), addend.bits.data(), kElements, 0.5F, true};
    const double sum = kernels->accumulate(GetParam(), args, 0, kElements);
    const auto after = total.widened();
    double squares = 0;
    for (std::size_t i = 0; i < kElements; ++i) {
      const double exact = 0.5 * before[i] + added[i];
      ASSERT_NEAR(after[i], exact, std::abs(exact) * unit_roundoff + 0x1p-24);
      squares += double{after[i]} * after[i];
    }
    EXPECT_NEAR(sum, squares, squares * 1e-7);
    EXPECT_EQ(sum, first_sum.value_or(sum)) << kernels->name;
    first_sum = sum;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Kernels,
                         testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16));

}  // namespace
}  // namespace overspill::kernels_test
