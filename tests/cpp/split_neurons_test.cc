#include <gtest/gtest.h>

#include <cerrno>
#include <numeric>

#include "base/bytes.h"
#include "base/checksum.h"
#include "engine/decoder.h"
#include "engine/model.h"
#include "engine/splitter.h"
#include "fakes.h"
#include "overspill/error.h"
#include "records/neurons.h"

namespace overspill::split_neurons_test {
namespace {

constexpr std::size_t kNeurons = 200;
constexpr std::size_t kWidth = 328;  // Not a whole number of warps.
constexpr std::size_t kLayers = 3;
constexpr std::size_t kAmpleRam = 8 * kMiB;

using Doubles = std::vector<double>;
using Floats = std::vector<float>;

// The parameter says whether the pack is predicted, and whether it is gated.
class SplitNeurons : public testing::TestWithParam<std::tuple<bool, bool>> {
 protected:
  SplitNeurons() {
    std::tie(pack_.predicted, pack_.gated) = GetParam();
    pack_.stride_bytes = pack_.vectors() * pack_.vector_bytes();
    records_ = noise(padded(kNeurons * pack_.stride_bytes) / sizeof(float));
    pack_.path = folder_.write(
        "pack", {reinterpret_cast<const char*>(records_.data()), records_.size() * sizeof(float)});
    for (std::size_t i = 0; i < kNeurons * pack_.vectors(); ++i) {
      pack_.checksums.push_back(checksum(std::as_bytes(std::span(&records_[i * kWidth], kWidth))));
    }
  }

  Floats noise(std::size_t count) {
    Floats values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

  // Every layer has the same neurons, and stands for a weight. The last weight is a bias.
  Model make(std::size_t ram_bytes) {
    Decoding decoding{.can_split = true};
    std::vector<ParameterSpec> specs;
    const std::size_t values = kNeurons * pack_.vectors() * kWidth;
    for (ParameterId id = 0; id < kLayers; ++id) {
      specs.push_back({"weight", values, DType::kFloat32, {{pack_.path, 0, values}}});
      decoding.tables.push_back({"layer", kNeurons, kNeurons / 2, {id}, pack_, {kLayers}});
    }
    specs.push_back({"bias", kWidth, DType::kFloat32, {{pack_.path, 0, kWidth}}});
    auto gpu = std::make_unique<LateGpu>();
    gpu_ = gpu.get();
    auto disk = std::make_unique<LateDisk>([this](IoOperation&) {
      return disk_fails_ ? std::optional<std::int64_t>(-EIO) : std::nullopt;
    });
    const Pool pool({{96 * kKiB, ram_bytes, {folder_ / "scratch"}}},
                    hardware_with(std::move(gpu), std::move(disk), 3));
    return {pool, specs, {.decoding = decoding}};
  }

  Floats operands_for(std::size_t tokens) { return noise(count_operands(pack_, kNeurons, tokens)); }

  static Doubles split(Model& model, std::size_t layer, std::size_t tokens, Floats operands) {
    Doubles totals(2 * tokens * kWidth);
    EXPECT_TRUE(model.splitter().begin(0));
    model.splitter().apply_neurons(layer, tokens, operands.data(), totals.data(), 0);
    model.splitter().end();
    for (std::size_t i = 0; i < tokens * kWidth; ++i) totals[i] += totals[tokens * kWidth + i];
    totals.resize(tokens * kWidth);
    return totals;
  }

  Doubles fetched(Model& model, std::size_t layer, std::size_t tokens, Floats operands) {
    Doubles totals(tokens * kWidth);
    const NeuronPass pass = pass_over(operands.data(), pack_, kNeurons, tokens, totals.data());
    std::vector<std::int32_t> uses(kNeurons);
    for (std::size_t i = 0; i < tokens * kNeurons; ++i)
      uses[i % kNeurons] += pass.scores[i] > 0 ? 1 : 0;
    EXPECT_TRUE(model.decoder().apply_neurons(layer, uses, pass, 0));
    gpu_->synchronize(0);
    return totals;
  }

  Doubles by_the_formula(std::size_t tokens, Floats operands) {
    Doubles totals(tokens * kWidth);
    const NeuronPass pass = pass_over(operands.data(), pack_, kNeurons, tokens, nullptr);
    for (std::size_t i = 0; i < tokens * kNeurons; ++i) {
      const std::size_t neuron = i % kNeurons;
      const std::size_t row = i / kNeurons * kWidth;
      const auto vector = [&](std::size_t at) {
        return &records_[(neuron * pack_.vectors() + at) * kWidth];
      };
      const auto dot = [&](std::size_t at, const float* biases) {
        return std::inner_product(vector(at), vector(at) + kWidth, pass.inputs + row,
                                  double{biases[neuron]});
      };
      if (pass.scores[i] <= 0) continue;
      double factor = std::max(pack_.predicted ? dot(0, pass.first_bias) : pass.scores[i], 0.0);
      if (pack_.gated) factor *= dot(1, pass.up_bias);
      for (std::size_t j = 0; j < kWidth; ++j)
        totals[row + j] += factor * vector(pack_.vectors() - 1)[j];
    }
    return totals;
  }

  TemporaryFolder folder_;
  std::mt19937 random_{1};
  PackedNeurons pack_{"", 0, 0, kWidth};
  Floats records_;
  Gpu* gpu_ = nullptr;
  std::atomic<bool> disk_fails_ = false;
};

TEST_P(SplitNeurons, WhereANeuronLiesChangesNoBit) {
  Model model = make(kAmpleRam);
  std::size_t on_gpu = 0;
  for (std::size_t pass = 0; pass < 24; ++pass) {
    const std::size_t tokens = pass % 4 == 3 ? 3 : 1;
    const Floats operands = operands_for(tokens);
    const Doubles totals = split(model, pass % kLayers, tokens, operands);
    EXPECT_THAT(totals,
                testing::Pointwise(testing::DoubleNear(5e-3), by_the_formula(tokens, operands)));
    if (pass % 5 == 4) {
      EXPECT_EQ(fetched(model, pass % kLayers, tokens, operands), totals);
    }
    EXPECT_EQ(split(model, pass % kLayers, tokens, operands), totals);
    on_gpu += gpu_->mailbox().order.rows[0];
  }
  auto moved = model.report().moved_bytes;
  EXPECT_GT(moved["host_products"], 0);
  EXPECT_GT(on_gpu, 0);
}

TEST_P(SplitNeurons, FetchingThemEndsAPassThatSplitsThem) {
  Model model = make(kAmpleRam);
  ASSERT_TRUE(model.splitter().begin(0));
  EXPECT_TRUE(model.splitter().takes_neurons(0, kMostSplitTokens));
  EXPECT_FALSE(model.splitter().takes_neurons(0, kMostSplitTokens + 1));
  fetched(model, 0, 1, operands_for(1));
  EXPECT_FALSE(model.splitter().is_splitting(0));
  model.splitter().end();
}

TEST_P(SplitNeurons, WithLittleRamTheyAreFetchedWithinThePass) {
  Model model = make(512 * kKiB);
  ASSERT_TRUE(model.splitter().begin(0));
  EXPECT_FALSE(model.splitter().takes_neurons(0, 1));
  fetched(model, 0, 1, operands_for(1));
  EXPECT_TRUE(model.splitter().is_splitting(0));
  model.splitter().end();
}

TEST_P(SplitNeurons, AFailedReadIsAnErrorAndCanBeTriedAgain) {
  Model model = make(kAmpleRam);
  const Floats operands = operands_for(2);
  disk_fails_ = true;
  EXPECT_THROW(split(model, 0, 2, operands), StorageError);
  disk_fails_ = false;
  EXPECT_THAT(split(model, 0, 2, operands),
              testing::Pointwise(testing::DoubleNear(5e-3), by_the_formula(2, operands)));
}

TEST_P(SplitNeurons, CapturedKernelsGoOutOfDateWithThePack) {
  Model model = make(kAmpleRam);
  const auto arrangement = [&] { return model.weights().hold_resident({}, 0, "").arrangement; };
  split(model, 0, 1, operands_for(1));
  const auto before = arrangement();
  split(model, 0, 1, operands_for(1));
  EXPECT_EQ(arrangement(), before);
  model.weights().fetch(kLayers, Access::kWrite, {});
  gpu_->synchronize(0);
  model.splitter().begin(0);
  EXPECT_FALSE(model.splitter().takes_neurons(0, 1));
  EXPECT_NE(arrangement(), before);
  model.splitter().end();
}

INSTANTIATE_TEST_SUITE_P(Packs, SplitNeurons, testing::Combine(testing::Bool(), testing::Bool()));

}  // namespace
}  // namespace overspill::split_neurons_test
