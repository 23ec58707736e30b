#include "kernels/gate.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

namespace overspill::gate_test {
namespace {

using element::GateForm;
using element::U32;

constexpr U32 kRows = 3;
constexpr U32 kWidth = 264;  // One lane takes two pieces.
constexpr std::size_t kOutputs = std::size_t{kRows} * kWidth;

double formula(const GateForm& form, double gate, double up, double factor) {
  const double limit = form.limit;
  gate = std::min(gate, limit);
  return factor * (std::clamp(up, -limit, limit) + form.offset) * gate /
         (1 + std::exp(-form.slope * gate));
}

std::vector<float> random_values(std::size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, 3);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(generator); });
  return values;
}

// Runs each of the GPU's threads, and returns the factors' gradients.
std::vector<float> run(const element::GateArgs& args) {
  std::vector<float> sums(kRows);
  for (U32 row = 0; row < kRows; ++row) {
    for (U32 lane = 0; lane < element::kGateLanes; ++lane) {
      sums[row] += element::gate_lane<element::Float32>(args, row, lane);
    }
  }
  return sums;
}

void check(const GateForm& form) {
  const std::vector<float> inputs = random_values(2 * kOutputs, 1);
  const std::vector<float> factors = random_values(kRows, 2);
  std::vector<float> incoming = random_values(kOutputs, 3);
  std::vector<float> outputs(kOutputs, NAN);
  std::vector<float> gradients(2 * kOutputs, NAN);
  run({form, kRows, kWidth, inputs.data(), factors.data(), outputs.data(), nullptr, nullptr});
  const std::vector<float> of_factors = run({form, kRows, kWidth, inputs.data(), factors.data(),
                                             incoming.data(), gradients.data(), nullptr});

  constexpr double kStep = 1e-6;
  std::vector<double> expected_of_factors(kRows);
  for (std::size_t i = 0; i < kOutputs; ++i) {
    const std::size_t row = i / kWidth;
    const std::size_t gate = form.alternates ? 2 * i : i + row * kWidth;
    const std::size_t up = gate + (form.alternates ? 1 : kWidth);
    const auto moved = [&](double gate_by, double up_by) {
      return formula(form, inputs[gate] + gate_by, inputs[up] + up_by, factors[row]);
    };
    const double scale = incoming[i] / (2 * kStep);
    ASSERT_NEAR(outputs[i], moved(0, 0), 1e-4);
    ASSERT_NEAR(gradients[gate], scale * (moved(kStep, 0) - moved(-kStep, 0)), 1e-3);
    ASSERT_NEAR(gradients[up], scale * (moved(0, kStep) - moved(0, -kStep)), 1e-3);
    expected_of_factors[row] += incoming[i] * formula(form, inputs[gate], inputs[up], 1);
  }
  for (U32 row = 0; row < kRows; ++row)
    EXPECT_NEAR(of_factors[row], expected_of_factors[row], 1e-2);
}

TEST(Gate, HalvesWithNoLimit) { check({false, 1, 0, INFINITY}); }

TEST(Gate, AlternatingAndClamped) { check({true, 1.702F, 1, 4}); }

}  // namespace
}  // namespace overspill::gate_test
