// Fetch, accumulate, clip and update, with no Python. A weight's gradient is the weight itself, so
// a stale or half-fetched weight changes every later step.

#include <gtest/gtest.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/bytes.h"
#include "engine/model.h"
#include "fakes.h"
#include "overspill/error.h"

namespace overspill::training_test {
namespace {

constexpr std::array<std::size_t, 3> kLayerElements{21001, 1, 9000};
constexpr int kSteps = 3;
constexpr AdamWStep kAdamW{.lr = 0.01, .eps = 1e-4};

using Weights = std::vector<std::vector<float>>;

Weights initial_weights(std::size_t layers) {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  Weights weights;
  for (ParameterId id = 0; id < layers * kLayerElements.size(); ++id) {
    std::ranges::generate(weights.emplace_back(kLayerElements[id % kLayerElements.size()]),
                          [&] { return normal(random); });
  }
  return weights;
}

struct Setting {
  DType dtype = DType::kFloat32;
  std::size_t ram_bytes = 64 * kMiB;
  std::size_t gpu_bytes = 0;  // None means no GPU.
  std::size_t pinnable_bytes = SIZE_MAX;
  bool late_disk = false;
  bool serial = false;
  std::size_t threads = 2;
  LateDisk::Fault fault{};
  DType moments = DType::kFloat32;
  Offloading activations = Offloading::kNever;
  // If set, the GPU budget is automatic, `gpu_bytes` is the card, and each step's passes take this.
  std::vector<std::size_t> pass_bytes{};
  int micro_batches = 2;
  std::size_t layers = 8;
};

class Job {
 public:
  explicit Job(const Setting& setting)
      : setting_(setting),
        gpu_(setting.gpu_bytes > 0
                 ? new LateGpu(true, setting.gpu_bytes * (setting.pass_bytes.empty() ? 64 : 1))
                 : nullptr),
        model_(make_model()) {}

  Weights train() {
    std::vector<ParameterId> ids(initial_.size());
    std::iota(ids.begin(), ids.end(), 0);
    model_.optimizer().prepare(ids, setting_.moments);
    for (int count = 1; count <= kSteps; ++count) {
      for (int i = 0; i < setting_.micro_batches; ++i) forward_and_backward(count);
      double squares = 0;
      for (const ParameterId id : ids) squares += std::pow(model_.gradients().norm(id, 0), 2);
      std::vector<ParameterStep> steps;
      for (const ParameterId id : ids) {
        model_.gradients().scale(id, 1 / std::sqrt(squares));
        steps.push_back({id, kAdamW});
        steps.back().hyperparameters.step = count;
      }
      model_.optimizer().step(steps, 0);
      for (const ParameterId id : ids) model_.gradients().clear(id);
      gpu_budgets.push_back(model_.report().budget_bytes["gpu"]);
      if (setting_.serial) model_.pool().synchronize();
    }
    Weights weights = initial_;
    for (const ParameterId id : ids) {
      const auto values = model_.checkpoints().snapshot({&id, 1}, Field::kWeight);
      select_cpu_kernels().convert(DType::kFloat32, weights[id].data(), setting_.dtype,
                                   values.get(), weights[id].size());
    }
    return weights;
  }

  [[nodiscard]] Report report() const { return model_.report(); }

  std::vector<std::size_t> gpu_budgets;  // After each step.

 private:
  // The weights are in one fp32 file, at odd offsets.
  Model make_model() {
    std::string contents = "odd";
    std::vector<ParameterSpec> specs;
    Budgets budgets{setting_.gpu_bytes, setting_.ram_bytes, {folder_ / "a", folder_ / "b"}};
    if (!setting_.pass_bytes.empty()) budgets.gpu_bytes.reset();
    ModelOptions options;
    options.activations = setting_.activations;
    options.blocks.resize(setting_.layers);
    for (const auto& weight : initial_) {
      options.blocks[specs.size() / kLayerElements.size()].push_back(specs.size());
      specs.push_back({"weight",
                       weight.size(),
                       setting_.dtype,
                       {{folder_ / "model", contents.size(), weight.size()}}});
      contents.append(reinterpret_cast<const char*>(weight.data()), weight.size() * sizeof(float));
      activations_.emplace_back(weight.size() * size_of(setting_.dtype));
    }
    folder_.write("model", contents);
    if (gpu_ != nullptr) gpu_->cap_pinning(setting_.pinnable_bytes);
    auto io = setting_.late_disk ? std::make_unique<LateDisk>(setting_.fault) : select_io_backend();
    return {
        Pool({budgets}, hardware_with(std::unique_ptr<Gpu>(gpu_), std::move(io), setting_.threads)),
        specs, options};
  }

  void run(const std::function<void()>& kernel) {
    gpu_ != nullptr ? gpu_->launch(kernel) : kernel();
  }

  void forward_and_backward(int step) {
    if (!setting_.pass_bytes.empty()) {
      const std::size_t bytes = setting_.pass_bytes[step - 1];
      model_.begin_pass({static_cast<double>(bytes), 0, true});
      EXPECT_TRUE(gpu_->hold(bytes)) << "step " << step;
    }
    ParameterId id = 0;
    std::vector<std::shared_ptr<Activation>> offloaded(initial_.size());
    for (std::size_t layer = 0; layer < setting_.layers; ++layer) {
      for (const Lease& weight : model_.weights().fetch_block(layer, {})) {
        auto& kept = activations_[id];
        run([&kept, data = weight.get()] { std::memcpy(kept.data(), data, kept.size()); });
        offloaded[id] = model_.activations().offload(kept.data(), kept.size(), 0);
        if (offloaded[id++]) run([&kept] { std::ranges::fill(kept, std::byte{0xff}); });
      }
    }
    while (id-- > 0) {
      if (offloaded[id]) model_.activations().restore(*offloaded[id], activations_[id].data(), 0);
      offloaded[id].reset();
      {
        const Lease weight = model_.weights().fetch(id, Access::kRead, {.backward = true});
        run([&kept = activations_[id], data = weight.get()] {
          EXPECT_EQ(std::memcmp(kept.data(), data, kept.size()), 0);
        });
      }
      model_.gradients().accumulate(id, activations_[id].data(), 0);
    }
  }

  Setting setting_;
  Weights initial_ = initial_weights(setting_.layers);
  TemporaryFolder folder_;
  std::vector<std::vector<std::byte>> activations_;
  LateGpu* gpu_;
  Model model_;
};

TEST(Training, OverRamAndDiskMatchesTheFormula) {
  Job job({.ram_bytes = 2 * kMiB});
  const Weights actual = job.train();
  EXPECT_GT(job.report().placement_bytes["optimizer"]["disk"], kMiB);
  EXPECT_LE(job.report().peak_bytes["ram"], 2 * kMiB);

  std::vector<double> weights;
  for (const auto& weight : initial_weights(Setting().layers))
    weights.insert(weights.end(), weight.begin(), weight.end());
  std::vector<double> first(weights.size());
  std::vector<double> second(weights.size());
  for (int count = 1; count <= kSteps; ++count) {
    const double norm =
        std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0));
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const double g = weights[i] / norm;
      first[i] += (g - first[i]) * (1 - kAdamW.beta1);
      second[i] += (g * g - second[i]) * (1 - kAdamW.beta2);
      const double spread = std::sqrt(second[i] / (1 - std::pow(kAdamW.beta2, count))) + kAdamW.eps;
      weights[i] -= kAdamW.lr * (kAdamW.weight_decay * weights[i] +
                                 first[i] / (1 - std::pow(kAdamW.beta1, count)) / spread);
    }
  }
  auto expected = weights.begin();
  for (const auto& weight : actual) {
    for (const float value : weight) ASSERT_NEAR(value, *expected++, 2e-6);
  }
}

class EveryDType : public testing::TestWithParam<DType> {};

TEST_P(EveryDType, PlacementOverlapAndDelayNeverChangeABit) {
  const Weights expected = Job({.dtype = GetParam(), .serial = true, .threads = 1}).train();
  const std::vector<Setting> settings{
      {.threads = 5},
      {.ram_bytes = 660 * kKiB},
      {.ram_bytes = 660 * kKiB, .late_disk = true},
      {.ram_bytes = 1500 * kKiB, .late_disk = true},
      {.ram_bytes = 1500 * kKiB, .late_disk = true, .serial = true},
      {.gpu_bytes = 64 * kMiB},
      {.gpu_bytes = 128 * kKiB},
      {.gpu_bytes = 400 * kKiB, .pinnable_bytes = 0},
      {.gpu_bytes = 400 * kKiB, .pinnable_bytes = 3 * kMiB},
      {.ram_bytes = 512 * kKiB, .gpu_bytes = 128 * kKiB, .late_disk = true},
      {.ram_bytes = 1200 * kKiB, .gpu_bytes = 1200 * kKiB, .late_disk = true},
      {.ram_bytes = 1200 * kKiB, .gpu_bytes = 1200 * kKiB, .late_disk = true, .serial = true},
  };
  for (Setting setting : settings) {
    SCOPED_TRACE(testing::Message()
                 << "ram " << setting.ram_bytes << ", gpu " << setting.gpu_bytes);
    setting.dtype = GetParam();
    Job job(setting);
    EXPECT_TRUE(job.train() == expected);
    Report report = job.report();
    EXPECT_LE(report.peak_bytes["ram"], setting.ram_bytes);
    EXPECT_LE(report.peak_bytes["gpu"], setting.gpu_bytes);
    EXPECT_EQ(report.peak_bytes["disk"] > 0, setting.ram_bytes < 2 * kMiB);
    EXPECT_EQ(report.features["pinned_memory"] == "refused", setting.pinnable_bytes != SIZE_MAX);
  }
}

INSTANTIATE_TEST_SUITE_P(Training, EveryDType,
                         testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16));

TEST(Training, OffloadedActivationsComeBackWhole) {
  const Weights expected = Job({}).train();
  for (const std::size_t gpu_bytes : {0 * kKiB, 128 * kKiB, 600 * kKiB}) {
    for (const std::size_t ram_bytes : {900 * kKiB, 8 * kMiB}) {
      SCOPED_TRACE(testing::Message() << "ram " << ram_bytes << ", gpu " << gpu_bytes);
      Job job({.ram_bytes = ram_bytes,
               .gpu_bytes = gpu_bytes,
               .late_disk = true,
               .activations = Offloading::kAlways});
      EXPECT_TRUE(job.train() == expected);
      Report report = job.report();
      EXPECT_GT(report.placement_bytes["activations"][ram_bytes < kMiB ? "disk" : "ram"], 0);
      EXPECT_LE(report.peak_bytes["ram"], ram_bytes);
      EXPECT_LE(report.peak_bytes["gpu"], gpu_bytes);
    }
  }
}

TEST(Training, AnAutomaticBudgetFollowsThePassesAndChangesNoBit) {
  Job job({.ram_bytes = 8 * kMiB,
           .gpu_bytes = 4 * kMiB,
           .activations = Offloading::kWhenShort,
           .pass_bytes = {kMiB, kMiB, 3 * kMiB}});
  EXPECT_TRUE(job.train() == Job({}).train());
  EXPECT_THAT(job.gpu_budgets, testing::ElementsAre(testing::Gt(2800 * kKiB),
                                                    testing::Gt(2800 * kKiB), testing::Lt(kMiB)));
  EXPECT_GT(job.report().placement_bytes["activations"]["ram"], 0);
}

TEST(Training, ShortMomentsAreRoundedAlikeEverywhere) {
  constexpr DType kShort = DType::kBFloat16;
  const Weights expected = Job({.moments = kShort}).train();
  EXPECT_FALSE(expected == Job({}).train());
  EXPECT_TRUE(Job({.ram_bytes = 660 * kKiB, .moments = kShort}).train() == expected);
  EXPECT_TRUE(Job({.gpu_bytes = 1200 * kKiB, .threads = 5, .moments = kShort}).train() == expected);
}

TEST(Training, ByteMomentsAreRoundedAlikeEverywhere) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const auto train = [&](Setting setting) {
      setting.dtype = dtype;
      setting.moments = DType::kByte;
      return Job(setting).train();
    };
    const Weights expected = train({});
    EXPECT_FALSE(expected == Job({.dtype = dtype}).train());
    EXPECT_TRUE(train({.ram_bytes = 660 * kKiB}) == expected);
    EXPECT_TRUE(train({.gpu_bytes = 700 * kKiB, .threads = 5}) == expected);
  }
}

TEST(Training, RelayedGradientsMakeRoomOnTheGpuAndChangeNoBit) {
  for (const int micro_batches : {1, 2}) {
    const Weights expected = Job({.micro_batches = micro_batches, .layers = 40}).train();
    for (const std::size_t pinnable_bytes : {SIZE_MAX, std::size_t{0}}) {
      Job job({.ram_bytes = 16 * kMiB,
               .gpu_bytes = 11 * kMiB,
               .pinnable_bytes = pinnable_bytes,
               .micro_batches = micro_batches,
               .layers = 40});
      EXPECT_TRUE(job.train() == expected);
      Report report = job.report();
      auto& placed = report.placement_bytes;
      EXPECT_EQ(placed["gradients"]["gpu"] < placed["weights"]["gpu"], micro_batches == 1);
      EXPECT_LE(report.peak_bytes["gpu"], 11 * kMiB);
    }
  }
}

TEST(Training, AFailedTransferEndsInAnErrorOrTheRightResult) {
  const Weights expected = Job({}).train();
  int errors = 0;
  for (int failing = 0; failing < 1500; failing += 67) {
    std::atomic<int> calls = 0;
    const auto fault = [&](IoOperation&) -> std::optional<std::int64_t> {
      return calls++ == failing ? std::optional(-EIO) : std::nullopt;
    };
    const std::size_t gpu_bytes = failing % 2 == 0 ? 0 : 200 * kKiB;
    try {
      Job job({.ram_bytes = 900 * kKiB, .gpu_bytes = gpu_bytes, .late_disk = true, .fault = fault});
      EXPECT_TRUE(job.train() == expected) << failing;
    } catch (const StorageError& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("Input/output error"));
      ++errors;
    }
  }
  EXPECT_GT(errors, 10);
}

TEST(Training, TheReportNamesASlowDisk) {
  const auto slow = [](IoOperation&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return std::nullopt;
  };
  Job job({.ram_bytes = 1500 * kKiB, .late_disk = true, .fault = slow});
  job.train();
  EXPECT_THAT(job.report().bottleneck, testing::StartsWith("disk_"));

  // Only the state spills, so all the waiting is for each update to finish.
  Job waiting({.ram_bytes = 2500 * kKiB, .late_disk = true, .serial = true, .fault = slow});
  waiting.train();
  EXPECT_THAT(waiting.report().bottleneck, testing::StartsWith("disk_"));
}

}  // namespace
}  // namespace overspill::training_test
