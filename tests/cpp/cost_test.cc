#include "predict/cost.h"

#include <gtest/gtest.h>

#include <numeric>

#include "base/bytes.h"
#include "engine/model.h"
#include "fakes.h"
#include "overspill/error.h"
#include "predict/cost_memory.h"
#include "predict/cost_resource.h"
#include "predict/probe.h"

namespace overspill::cost::cost_test {
namespace {

using Call = Stage::Call;

constexpr std::size_t kLayers = 32;
constexpr std::size_t kLayerBytes = 2 * kMiB;
constexpr double kFast = 1e18;

// Equal bf16 layers, each of which computes for `seconds` in each direction.
struct Chain {
  Chain(Budgets budgets, double seconds, bool trains) {
    job.budgets = std::move(budgets);
    const std::vector<Work> work{{"matmul", 1, 1, seconds}};
    for (ParameterId id = 0; id < kLayers; ++id) {
      job.parameters.push_back({"layer", kLayerBytes / 2, DType::kBFloat16});
      job.tensors.push_back({id});
      job.options.blocks.push_back({id});
      if (trains) job.trainable.push_back(id);
      trace.stages.push_back({Call::kBlock, id, 0, work});
    }
    for (ParameterId id = job.trainable.size(); id-- > 0;) {
      trace.stages.push_back({Call::kWeight, id, 0, work});
      trace.stages.push_back({Call::kGradient, id});
    }
    if (job.budgets.gpu_bytes) capacity.gpu = Supply{kGiB, kGiB};
  }

  [[nodiscard]] Prediction predicted() const { return predict(job, trace, capacity, rates); }

  Job job;
  Trace trace;
  Capacity capacity{std::nullopt, {kGiB, kGiB}, kGiB};
  Rates rates{kFast, kFast, 0, kFast, kFast, kFast,
              kFast, kFast, 0, kFast, 0,     {{"matmul", {{1, 1}}}}};
};

TEST(Resource, LaterWorkFillsTheGaps) {
  Resource drive;
  EXPECT_EQ(drive.take(2, 1), 3);
  EXPECT_EQ(drive.take(5, 1), 6);
  EXPECT_EQ(drive.take(0, 1), 1);
  EXPECT_EQ(drive.take(0, 4), 7);
  EXPECT_EQ(drive.take(6, 1), 8);
}

TEST(CachedPeak, CountsWhatFragmentationStrands) {
  const std::vector<MemoryEvent> growing{{0, 40 * kMiB}, {0, 0}, {1, 60 * kMiB}, {1, 0}};
  EXPECT_EQ(live_peak(growing), 60 * kMiB);
  EXPECT_EQ(cached_peak(growing), 100 * kMiB);
  EXPECT_EQ(cached_peak(growing, 70 * kMiB), 60 * kMiB);
  // The halves share the first segment, and merge again.
  const std::vector<MemoryEvent> reusing{{0, 60 * kMiB}, {0, 0}, {1, 30 * kMiB}, {2, 30 * kMiB},
                                         {1, 0},         {2, 0}, {3, 60 * kMiB}};
  EXPECT_EQ(cached_peak(reusing), 60 * kMiB);
}

TEST(Cost, StreamingTakesTheLongerOfComputeAndTheLink) {
  for (const double seconds : {0.1, 10.0}) {
    Chain chain({8 * kMiB, 512 * kMiB}, seconds, false);
    chain.rates.to_gpu = kLayerBytes;
    Prediction plan = chain.predicted();
    const auto streamed = static_cast<double>(plan.placement_bytes["weights"]["ram"]);
    EXPECT_EQ(plan.timing.moved_bytes["to_device"], streamed);
    const double expected = std::max(kLayers * seconds, streamed / kLayerBytes);
    EXPECT_NEAR(plan.timing.step_seconds, expected, expected / 100);
    EXPECT_EQ(plan.timing.bottleneck, seconds < 1 ? "link" : "compute");
  }
}

Chain split_chain() {
  Chain chain({16 * kMiB, 512 * kMiB}, 1, false);
  chain.job.options.decoding = Decoding{.can_split = true};
  for (ParameterId id = 0; id < kLayers; ++id) chain.job.options.decoding->multiplied.push_back(id);
  chain.rates.to_gpu = kLayerBytes / 8.0;
  chain.rates.ram_read = 3 * kLayerBytes / 8.0;
  return chain;
}

TEST(Cost, TheCoresAndTheLinkShareTheWeightsInRam) {
  Chain chain = split_chain();
  Prediction plan = chain.predicted();
  // Two more layers lie in the window.
  const auto in_ram = static_cast<double>(plan.placement_bytes["weights"]["ram"]) - 2 * kLayerBytes;
  ASSERT_GT(in_ram, 0);
  EXPECT_NEAR(plan.timing.step_seconds, kLayers + 2 * in_ram / kLayerBytes, 0.01);
  EXPECT_NEAR(plan.timing.moved_bytes["host_products"], 0.75 * in_ram, 1);
  EXPECT_NEAR(plan.timing.moved_bytes["to_device"], 0.25 * in_ram, 1);
  EXPECT_EQ(plan.timing.bottleneck, "host_products");

  chain.rates.ram_copy =
      kLayerBytes / 5.0;  // RAM gives 0.4 layers a second, and they could take 0.5.
  EXPECT_NEAR(chain.predicted().timing.step_seconds, kLayers + 2.5 * in_ram / kLayerBytes, 0.01);
  chain.rates.ram_read = 0;
  EXPECT_NEAR(chain.predicted().timing.step_seconds, kLayers + in_ram / kLayerBytes / 0.325, 0.01);
}

TEST(Cost, ManyTokensStreamToTheGpuInstead) {
  Chain chain = split_chain();
  chain.trace.tokens = kMostSplitTokens;
  EXPECT_GT(chain.predicted().timing.moved_bytes["host_products"], 0);
  chain.trace.tokens += 1;
  Prediction plan = chain.predicted();
  EXPECT_EQ(plan.timing.moved_bytes["host_products"], 0);
  EXPECT_EQ(plan.timing.moved_bytes["to_device"], plan.placement_bytes["weights"]["ram"]);
  EXPECT_EQ(plan.timing.bottleneck, "link");
}

TEST(Cost, WithoutRoomToPrefetchTheyAdd) {
  Chain chain({kLayerBytes, 512 * kMiB}, 1, false);
  chain.rates.to_gpu = kLayerBytes;
  EXPECT_NEAR(chain.predicted().timing.step_seconds, 2 * kLayers, 0.1);
}

TEST(Cost, AHostThatWaitsForTheGpuLosesItsLead) {
  Chain chain({512 * kMiB, 512 * kMiB}, 0, false);
  chain.rates.seconds_per_operator = 1;
  // The GPU has 5 seconds of work, and the host then takes 3 to launch a little more.
  chain.trace.stages = {{Call::kNone, 0, 0, {{"matmul", 1, 1, 5}}}, {Call::kNone, 0, 3}};
  EXPECT_NEAR(chain.predicted().timing.step_seconds, 5, 1e-6);
  chain.trace.stages.back().call = Call::kWait;
  EXPECT_NEAR(chain.predicted().timing.step_seconds, 8, 1e-6);
  EXPECT_EQ(chain.predicted().timing.bottleneck, "compute");
}

TEST(Cost, OnlyTheForwardPassHidesTheUpdate) {
  Chain chain({12 * kMiB, 900 * kMiB}, 1, true);
  chain.rates.adamw_parameters = kLayerBytes / 2.0 / 3;
  const Timing timing = chain.predicted().timing;
  // Three seconds a layer, the last layer's forward pass, and the whole backward pass.
  EXPECT_NEAR(timing.step_seconds, 3 * kLayers + 1 + kLayers, 0.1);
  EXPECT_EQ(timing.bottleneck, "host_update");

  chain.job.micro_batches = 100;
  EXPECT_NEAR(chain.predicted().timing.step_seconds, timing.step_seconds + 99 * 2.0 * kLayers, 1);
}

TEST(Cost, StateOnDiskIsReadAndWrittenOnceAStep) {
  Chain chain({std::nullopt, 256 * kMiB}, 0, true);
  chain.rates.disk_read = 2e6;
  chain.rates.disk_write = 1e6;
  Prediction plan = chain.predicted();
  const auto state = static_cast<double>(plan.placement_bytes["optimizer"]["disk"]);
  ASSERT_GT(state, 0);
  EXPECT_NEAR(plan.timing.step_seconds, state / 2e6 + state / 1e6, 0.1);
  EXPECT_EQ(plan.timing.bottleneck, "disk_write");
}

TEST(Cost, PlacesAsTheEngineDoes) {
  const TemporaryFolder folder;
  Chain chain({40 * kMiB, 60 * kMiB, {folder / "scratch"}}, 1, true);
  const Pool pool({chain.job.budgets},
                  hardware_with(std::make_unique<LateGpu>(), make_thread_backend()));
  Model model(pool, chain.job.parameters, chain.job.options);
  std::vector<std::byte> zeros(kLayerBytes);
  for (const ParameterId id : chain.job.trainable) model.weights().write(id, {zeros.data()}, 0);
  model.optimizer().prepare(chain.job.trainable);
  const Prediction plan = chain.predicted();
  EXPECT_EQ(plan.placement_bytes, model.report().placement_bytes);
  EXPECT_EQ(plan.peak_bytes.at("gpu"), model.report().peak_bytes.at("gpu"));
}

TEST(Cost, NamesWhatDoesNotFit) {
  const auto obstacle = [](const auto& spoil) {
    Chain chain({12 * kMiB, 64 * kMiB}, 1, true);
    spoil(chain);
    const auto found = chain.predicted().obstacles;
    return std::accumulate(found.begin(), found.end(), std::string());
  };
  using testing::HasSubstr;
  EXPECT_EQ(obstacle([](Chain&) {}), "");
  EXPECT_THAT(obstacle([](Chain& c) { c.capacity.disk_bytes = kMiB; }), HasSubstr("scratch"));
  EXPECT_THAT(obstacle([](Chain& c) { c.capacity.ram.available_bytes = kMiB; }), HasSubstr("RAM"));
  EXPECT_THAT(obstacle([](Chain& c) { c.trace.keeping = {{0, kGiB}}; }), HasSubstr("activations"));
  EXPECT_THAT(obstacle([](Chain& c) { c.job.budgets.gpu_bytes = kMiB; }),
              HasSubstr("gpu=\"2MiB\""));
}

TEST(Cost, ActivationsOnTheCpuShrinkAnAutomaticBudgetOrAreRefused) {
  Chain chain({}, 1, true);
  chain.trace.offloading = chain.trace.keeping = {{0, 700 * kMiB}};
  const Prediction plan = predict(chain.job, chain.trace, chain.capacity, std::nullopt);
  EXPECT_THAT(plan.obstacles, testing::IsEmpty());
  EXPECT_LT(plan.budget_bytes.at("ram"), kGiB - 796 * kMiB);
  EXPECT_LT(plan.peak_bytes.at("ram"), kGiB);
  EXPECT_LT(plan.activation_room_bytes, plan.activation_bytes);

  chain.job.budgets.ram_bytes = 300 * kMiB;
  EXPECT_GT(chain.predicted().missing_ram_bytes, 100 * kMiB);
}

TEST(Cost, TheRoomForActivationsOnAGpuIsWhatTheFirstPassFinds) {
  Chain chain({}, 1, true);
  chain.capacity.gpu = Supply{256 * kMiB, 256 * kMiB};
  chain.trace.offloading = chain.trace.keeping = {{0, 40 * kMiB}};
  EXPECT_NEAR(chain.predicted().activation_room_bytes, 192 * kMiB, 8 * kMiB);
}

TEST(Cost, StateDoesNotFillRamBeforeAnAutomaticGpuBudgetHasSettled) {
  Chain chain({}, 1, true);
  chain.capacity.gpu = Supply{600 * kMiB, 600 * kMiB};
  Prediction plan = chain.predicted();
  EXPECT_EQ(plan.placement_bytes["optimizer"]["ram"], 0);
  EXPECT_LT(plan.peak_bytes["ram"], plan.placement_bytes["optimizer"]["gpu"] * 2 / 3);
}

TEST(Cost, AGpuThatSharesRamIsCountedOnce) {
  Chain chain({kGiB / 2, std::nullopt}, 1, true);
  const auto both = [&] {
    const ByTier budgets = chain.predicted().budget_bytes;
    return budgets.at("gpu") + budgets.at("ram");
  };
  EXPECT_GT(both(), kGiB);
  chain.capacity.gpu_shares_ram = true;
  EXPECT_LT(both(), kGiB);
}

TEST(Probe, MeasuresEveryRouteAndNamesWhatIsRefused) {
  const TemporaryFolder folder;
  Probe probe(hardware_with(std::make_unique<LateGpu>(false), make_thread_backend()),
              {0.001, 2 * kMiB, 4 * kMiB});
  for (const Figures& figures : {probe.ram(), probe.gpu(), probe.disk({folder / "scratch"})}) {
    for (const auto& [name, value] : figures) {
      EXPECT_TRUE(value < kFast && (name.ends_with("per_second") ? value > 0 : value >= 0)) << name;
    }
  }
  EXPECT_EQ(probe.features().at("pinned_memory"), "refused");
  EXPECT_TRUE(std::filesystem::is_empty(folder / "scratch"));
}

}  // namespace
}  // namespace overspill::cost::cost_test
