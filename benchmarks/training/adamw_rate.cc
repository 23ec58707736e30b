// The model's AdamW step on a bf16 model in RAM, beside a loop that only moves the same bytes.
// Usage: adamw_rate [MILLIONS_OF_PARAMETERS]

#include <array>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "common/statistics.h"
#include "engine/model.h"
#include "memory/allocator.h"

namespace overspill {
namespace {

constexpr std::size_t kTensorElements = 16 * kMiB;
constexpr std::size_t kTaskElements = 256 * kKiB;
constexpr int kRounds = 9;

// Reads 14 bytes and writes 12 for each parameter, as the update does, on the same kind of memory.
class MoveOnly {
 public:
  MoveOnly(std::size_t elements, std::size_t gap_elements, const Hardware& hardware)
      : elements_(elements),
        stride_(elements + gap_elements),
        processors_(nullptr, *hardware.kernels, hardware.threads) {
    allocator_.set_limit(Tier::kRam, SIZE_MAX);
    memory_ = allocator_.allocate(Tier::kRam, 14 * stride_, false, "the benchmark");
  }

  void run() {
    processors_.workers().parallel_for(elements_ / kTaskElements, [this](std::size_t task) {
      auto* first = reinterpret_cast<std::uint32_t*>(memory_.data());
      std::uint32_t* second = first + stride_;
      auto* weight = reinterpret_cast<std::uint16_t*>(second + stride_);
      std::uint16_t* low = weight + stride_;
      const std::uint16_t* gradient = low + stride_;
#pragma omp simd
      for (std::size_t i = task * kTaskElements; i < (task + 1) * kTaskElements; ++i) {
        const std::uint16_t change = gradient[i];
        first[i] += change;
        second[i] += change;
        weight[i] += change;
        low[i] += change;
      }
    });
  }

 private:
  std::size_t elements_;
  std::size_t stride_;
  Processors processors_;
  Allocator allocator_{processors_};
  Allocation memory_;
};

class Training {
 public:
  explicit Training(std::size_t tensors)
      : model_(Pool({{.ram_bytes = tensors * kTensorElements * 14 + kGiB}}),
               std::vector<ParameterSpec>(tensors, {"w", kTensorElements, DType::kBFloat16}), {}) {
    std::vector<std::uint16_t> values(kTensorElements);
    std::mt19937 random(0);
    std::normal_distribution<float> normal(0, 0.02F);
    for (auto& value : values) value = element::BFloat16::narrow(normal(random));
    std::vector<ParameterId> ids;
    for (ParameterId id = 0; id < tensors; ++id) {
      model_.weights().write(id, {values.data()}, 0);
      ids.push_back(id);
      steps_.push_back({.id = id});
    }
    model_.optimizer().prepare(ids);
    for (const ParameterId id : ids) model_.gradients().accumulate(id, values.data(), 0);
  }

  void run() {
    model_.optimizer().step(steps_, 0);
    model_.pool().synchronize();
    for (ParameterStep& step : steps_) ++step.hyperparameters.step;
  }

 private:
  Model model_;
  std::vector<ParameterStep> steps_;
};

void measure(std::size_t millions) {
  const std::size_t tensors = ceil_div(millions * 1000 * 1000, kTensorElements);
  const auto elements = static_cast<double>(tensors * kTensorElements);
  const Hardware hardware = Hardware::detect(std::nullopt);
  Training training(tensors);
  // Arrays that line up can contend for cache sets and memory banks, so the better of two counts.
  MoveOnly aligned(tensors * kTensorElements, 0, hardware);
  MoveOnly staggered(tensors * kTensorElements, 83 * kKiB + 288, hardware);
  const auto rate = [&](auto& subject) {
    const double start = now_seconds();
    subject.run();
    return elements / (now_seconds() - start) / 1e9;
  };

  training.run();
  std::array<std::vector<double>, 2> rates;
  for (int round = 0; round < kRounds; ++round) {
    rates[0].push_back(rate(training));
    rates[1].push_back(std::max(rate(aligned), rate(staggered)));
  }
  const Spread adamw = spread_of(rates[0]);
  const Spread moving = spread_of(rates[1]);
  std::printf("%.0f M random parameters, %zu threads, %s; G parameters/s, median (range) of %d\n",
              elements / 1e6, hardware.threads, hardware.kernels->name, kRounds);
  std::printf("AdamW step  %.2f (%.2f to %.2f)\n", adamw.median, adamw.least, adamw.most);
  std::printf("move only   %.2f (%.2f to %.2f)\n", moving.median, moving.least, moving.most);
  std::printf("ratio       %.0f%%\n", 100 * adamw.median / moving.median);
}

}  // namespace
}  // namespace overspill

int main(int argc, char** argv) try {
  overspill::measure(argc > 1 ? std::stoul(argv[1]) : 256);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
