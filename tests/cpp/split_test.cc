#include <gtest/gtest.h>

#include <cerrno>
#include <cstring>
#include <future>
#include <numeric>
#include <thread>

#include "base/bytes.h"
#include "engine/model.h"
#include "engine/splitter.h"
#include "fakes.h"
#include "overspill/error.h"
#include "placement/balance.h"
#include "split/crew.h"

namespace overspill::split_test {
namespace {

constexpr std::size_t kTables = 3;
constexpr std::size_t kExperts = 16;
constexpr std::size_t kChosen = 4;
constexpr std::size_t kRows = 40;
constexpr std::size_t kColumns = 128;
constexpr std::size_t kMatrixValues = kRows * kColumns;
constexpr std::size_t kExpertBytes = 2 * kMatrixValues * sizeof(float);
constexpr std::size_t kDenseMatrices = 6;
constexpr std::size_t kDenseRows = 1000;

using Floats = std::vector<float>;

Floats random_floats(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// One product, whose memory stands for the GPU's.
struct Product {
  ParameterId weight = 0;
  std::size_t rows = 0;
  std::size_t pairs_per_input = 1;
  Floats inputs;
  std::vector<std::int64_t> choices{};
  Floats outputs{};
};

class Split : public testing::Test {
 protected:
  // Each table has two stacks.
  Model with_experts(std::size_t on_gpu, std::size_t ram_bytes, LateDisk::Fault fault = {}) {
    Decoding decoding{.can_split = true};
    for (std::size_t table = 0; table < kTables; ++table) {
      decoding.tables.push_back({"table", kExperts, 2, {2 * table, 2 * table + 1}});
    }
    return make(2 * kTables, kExperts * kMatrixValues, decoding, on_gpu * kExpertBytes, ram_bytes,
                std::move(fault));
  }

  // Most experts are on a disk, which fails until the test clears `disk_fails_`.
  Model with_a_failing_disk() {
    Model model = with_experts(6, 1200 * kKiB, [this](IoOperation&) {
      return disk_fails_ ? std::optional<std::int64_t>(-EIO) : std::nullopt;
    });
    disk_fails_ = true;
    return model;
  }

  // Each table also has a router, after all the stacks.
  Model with_routers(std::size_t on_gpu, std::size_t ram_bytes = 8 * kMiB,
                     LateDisk::Fault fault = {}) {
    Decoding decoding{.can_split = true};
    for (std::size_t table = 0; table < kTables; ++table) {
      decoding.tables.push_back(
          {"table", kExperts, 2, {2 * table, 2 * table + 1}, {}, {}, 2 * kTables + table});
    }
    routers_ = kTables;
    return make(2 * kTables, kExperts * kMatrixValues, decoding, on_gpu * kExpertBytes, ram_bytes,
                std::move(fault));
  }

  // All but one or two live in RAM. Each is a block.
  Model with_matrices(std::size_t gpu_bytes = 3 * kDenseRows * kColumns * sizeof(float)) {
    Decoding decoding{.can_split = true};
    for (ParameterId id = 0; id < kDenseMatrices; ++id) decoding.multiplied.push_back(id);
    return make(kDenseMatrices, kDenseRows * kColumns, decoding, gpu_bytes, 16 * kMiB, {});
  }

  Model make(std::size_t count, std::size_t elements, const Decoding& decoding,
             std::size_t gpu_bytes, std::size_t ram_bytes, LateDisk::Fault fault) {
    weights_.clear();
    std::vector<ParameterSpec> specs;
    ModelOptions options{.decoding = decoding};
    for (ParameterId id = 0; id < count + routers_; ++id) {
      if (id == count) elements = kExperts * kColumns;
      const Floats& values = weights_.emplace_back(random_floats(elements, id));
      const auto path = folder_.write(
          std::to_string(files_++),
          {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
      specs.push_back({"weight", elements, DType::kFloat32, {{path, 0, elements}}});
      if (decoding.tables.empty()) options.blocks.push_back({id});
    }
    auto gpu = std::make_unique<LateGpu>(pins_);
    gpu_ = gpu.get();
    const Pool pool({{gpu_bytes, ram_bytes, {folder_ / "scratch"}}},
                    hardware_with(std::move(gpu), std::make_unique<LateDisk>(std::move(fault)), 3));
    return {pool, specs, options};
  }

  void queue(Model& model, Product made) {
    Product& product = queued_.emplace_back(std::move(made));
    const std::size_t pairs = product.inputs.size() / kColumns * product.pairs_per_input;
    product.outputs.assign(pairs * product.rows, -1);
    const MatrixForm form(DType::kFloat32, product.rows, kColumns);
    ASSERT_TRUE(model.splitter().takes(product.weight, form, pairs, DType::kFloat32));
    model.splitter().multiply(
        product.weight,
        {form, DType::kFloat32, pairs, product.pairs_per_input, product.inputs.data(),
         product.outputs.data(), product.choices.empty() ? nullptr : product.choices.data()},
        0);
  }

  void queue_layer(Model& model, std::size_t table, const std::vector<std::int64_t>& choices) {
    const std::size_t values = choices.size() * kColumns;
    queue(model, {2 * table, kRows, 2, random_floats(values / 2, random_()), choices});
    queue(model, {2 * table + 1, kRows, 1, random_floats(values, random_()), choices});
  }

  // One choice in seventeen stands for no expert.
  void run_experts(Model& model, std::size_t tokens) {
    ASSERT_TRUE(model.splitter().begin(0));
    for (std::size_t table = 0; table < kTables; ++table) {
      std::vector<std::int64_t> choices(2 * tokens);
      for (auto& each : choices) each = static_cast<std::int64_t>(random_() % (kExperts + 1));
      queue_layer(model, table, choices);
    }
    model.splitter().end();
    expect_right_products();
  }

  // As in a real model, each layer after the first chooses what its router makes of about the same
  // input. With `surprises`, the last one does not.
  void queue_token(Model& model, bool surprises = false) {
    const Floats input = random_floats(kColumns, random_());
    for (std::size_t table = 0; table < kTables; ++table) {
      std::vector<std::int64_t> choices(kExperts);
      std::iota(choices.begin(), choices.end(), 0);
      std::ranges::sort(choices, {}, [&](std::int64_t expert) {
        const float* row = &weights_[2 * kTables + table][expert * kColumns];
        const float score = std::inner_product(input.begin(), input.end(), row, 0.0F);
        return surprises && table + 1 == kTables ? score : -score;
      });
      choices.resize(kChosen);
      queue(model, {2 * table, kRows, kChosen, input, choices});
      queue(model, {2 * table + 1, kRows, 1, random_floats(kChosen * kColumns, 1), choices});
    }
  }

  void run_token(Model& model, bool surprises = false) {
    ASSERT_TRUE(model.splitter().begin(0));
    queue_token(model, surprises);
    model.splitter().end();
    expect_right_products();
  }

  // The GPU stays behind until the result is set.
  std::promise<void> stall_the_gpu() {
    std::promise<void> release;
    late_gpu().launch([released = release.get_future().share()] { released.wait(); });
    return release;
  }

  [[nodiscard]] LateGpu& late_gpu() const { return static_cast<LateGpu&>(*gpu_); }

  void run_matrices(Model& model, std::size_t vectors) {
    ASSERT_TRUE(model.splitter().begin(0));
    for (ParameterId id = 0; id < kDenseMatrices; ++id) {
      if (model.weights().is_resident(id)) continue;
      EXPECT_EQ(model.weights().fetch_block(id, {}).front(), nullptr);
      queue(model, {id, kDenseRows, 1, random_floats(vectors * kColumns, random_())});
    }
    model.splitter().end();
    EXPECT_FALSE(queued_.empty());
    expect_right_products();
  }

  // To the bit, whichever side computed them, wherever the processor has a fused multiply-add.
  void expect_right_products() {
    Workers none("none", 0);
    for (const Product& product : std::exchange(queued_, {})) {
      const MatrixForm form(DType::kFloat32, product.rows, kColumns);
      Floats expected(product.outputs.size());
      for (std::size_t pair = 0; pair < expected.size() / product.rows; ++pair) {
        const std::size_t expert = product.choices.empty() ? 0 : product.choices[pair];
        if (expert == kExperts) continue;
        const void* matrix = &weights_[product.weight][expert * kMatrixValues];
        multiply(select_cpu_kernels(), none,
                 {form,
                  {&matrix, 1},
                  &product.inputs[pair / product.pairs_per_input * kColumns],
                  &expected[pair * product.rows]});
      }
      const float slack = std::string(select_cpu_kernels().name) == "baseline" ? 1e-4F : 0;
      EXPECT_THAT(product.outputs, testing::Pointwise(testing::FloatNear(slack), expected));
    }
  }

  static std::uint64_t moved(const Model& model, const std::string& name) {
    return model.report().moved_bytes[name];
  }

  static ParameterId first_in_ram(const Model& model) {
    ParameterId id = 0;
    while (model.weights().is_resident(id)) ++id;
    return id;
  }

  Gpu* gpu_ = nullptr;  // The latest model's.
  bool pins_ = true;
  std::size_t routers_ = 0;
  std::atomic<bool> disk_fails_ = false;
  TemporaryFolder folder_;
  std::size_t files_ = 0;
  std::vector<Floats> weights_;
  std::deque<Product> queued_;
  std::mt19937 random_{1};
};

TEST_F(Split, TheCoresAndTheLinkShareTheRowsOfAMatrix) {
  Model model = with_matrices();
  for (const std::size_t vectors : {1, 3, 16}) run_matrices(model, vectors);
  EXPECT_GT(moved(model, "host_products"), 0);
  EXPECT_GT(model.report().rates["to_device"], 0);
}

TEST_F(Split, AMatrixInTheWindowIsUsedThereUntilTheWindowIsNeeded) {
  pins_ = false;
  Model model = with_matrices();
  const ParameterId id = first_in_ram(model);
  const auto multiply_by_it = [&] {
    queue(model, {id, kDenseRows, 1, random_floats(kColumns, 1)});
  };
  const auto fetch_the_others = [&] {
    for (ParameterId other = id + 1; other < kDenseMatrices; ++other) {
      const Lease lease = model.weights().fetch(other, Access::kRead, {});
      EXPECT_EQ(*static_cast<const float*>(lease.get()), weights_[other][0]);
    }
  };
  for (std::size_t pass = 0; pass < 12; ++pass) {
    // With a lease it stays, whatever the forecast wants.
    Lease lease = model.weights().fetch(id, Access::kRead, {});
    const std::uint64_t before = moved(model, "host_products");
    ASSERT_TRUE(model.splitter().begin(0));
    lease.reset();
    multiply_by_it();
    if (pass % 3 == 1) fetch_the_others();
    if (pass % 3 == 2) std::jthread(fetch_the_others).join();
    multiply_by_it();
    model.splitter().end();
    expect_right_products();
    EXPECT_EQ(moved(model, "host_products") > before, pass % 3 > 0);
  }
}

TEST_F(Split, AWindowThatWasKeptTooSmallCanStillGrowDuringAPass) {
  constexpr std::size_t kValues = kDenseRows * kColumns;
  Model model = with_matrices(22 * kValues);
  ASSERT_FALSE(model.weights().is_resident(kDenseMatrices - 1));
  Lease view = model.weights().fetch(kDenseMatrices - 1, Access::kRead, {});
  const auto path = folder_.write("large", std::string(10 * kValues, 0));
  model.add({{"large", 5 * kValues / 2, DType::kFloat32, {{path, 0, 5 * kValues / 2}}}},
            {{kDenseMatrices}});
  view.reset();
  gpu_->synchronize(0);
  model.begin_pass({1, 1, false});
  ASSERT_TRUE(model.splitter().begin(0));
  EXPECT_NE(model.weights().fetch(kDenseMatrices, Access::kRead, {}), nullptr);
  model.splitter().end();
}

TEST_F(Split, TheyShareTheRowsOfAnExpertToo) {
  Model model = with_experts(4, 8 * kMiB);
  ASSERT_TRUE(model.splitter().begin(0));
  queue_layer(model, 0, {5, kExperts});
  model.splitter().end();
  expect_right_products();
  EXPECT_GT(moved(model, "host_products"), 0);
  EXPECT_LT(moved(model, "host_products"), kExpertBytes);
}

TEST_F(Split, TheCoresTakeAllThatIsNotPinned) {
  pins_ = false;
  Model dense = with_matrices();
  run_matrices(dense, 2);
  EXPECT_EQ(moved(dense, "host_products"), dense.report().placement_bytes["weights"]["ram"]);
  Model mixture = with_experts(4, 8 * kMiB);
  run_experts(mixture, 3);
}

TEST_F(Split, ExpertsAreRightFromEveryTier) {
  // With room in RAM for all of them, and for about half.
  for (const std::size_t ram_bytes : {8 * kMiB, 1200 * kKiB}) {
    Model model = with_experts(6, ram_bytes);
    for (std::size_t pass = 0; pass < 24; ++pass) run_experts(model, 1 + pass % 4);
    EXPECT_GT(moved(model, "host_products"), 0);
  }
}

TEST_F(Split, TheNextLayersExpertsAreGuessedAndWrongGuessesChangeNothing) {
  Model model = with_routers(6);
  for (std::size_t pass = 0; pass < 24; ++pass) run_experts(model, 1 + pass % 5 / 4);
  ASSERT_TRUE(model.splitter().begin(0));
  queue_layer(model, 1, {1, 2});
  model.splitter().end();
  Floats expected;
  const Floats& input = queued_.front().inputs;
  for (std::size_t expert = 0; expert < kExperts; ++expert) {
    const float* row = &weights_[2 * kTables + 2][expert * kColumns];
    expected.push_back(std::inner_product(input.begin(), input.end(), row, 0.0F));
  }
  Floats scores(kExperts);
  std::memcpy(scores.data(), &gpu_->mailbox().scores[0], kExperts * sizeof(float));
  EXPECT_THAT(scores, testing::Pointwise(testing::FloatNear(1e-3F), expected));
}

TEST_F(Split, SafeGuessesAreCarriedToTheGpuHoweverLateTheyArrive) {
  for (const int milliseconds : {0, 2}) {
    Model model = with_routers(6);
    late_gpu().slow_link(std::chrono::milliseconds(milliseconds));
    for (std::size_t pass = 0; pass < 80; ++pass) run_token(model, pass % 16 == 15);
    EXPECT_GT(gpu_->mailbox().carried, 0);
  }
}

TEST_F(Split, GuessesThatAreOftenWrongMoveNothing) {
  Model model = with_routers(6);
  for (std::size_t pass = 0; pass < 60; ++pass) run_token(model, true);
  EXPECT_EQ(gpu_->mailbox().carried, 0);
}

TEST_F(Split, ASafeGuessIsReadFromDiskBeforeItsLayerAsks) {
  Model model = with_routers(6, 1500 * kKiB, [this](IoOperation&) {
    return disk_fails_ ? std::optional<std::int64_t>(-EIO) : std::nullopt;
  });
  for (std::size_t pass = 0; pass < 60; ++pass) run_token(model, pass % 16 == 7);
  // The first layer's experts are in memory after one such pass, so only guesses are then read.
  const auto bytes_read_by_first_layer = [&] {
    const std::uint64_t before = moved(model, "disk_read");
    const std::vector<std::int64_t> choices{0, 1, 2, 3};
    model.splitter().begin(0);
    queue(model, {0, kRows, kChosen, random_floats(kColumns, random_()), choices});
    model.splitter().end();
    expect_right_products();
    return moved(model, "disk_read") - before;
  };
  for (std::size_t pass = 0; pass < 30; ++pass) {
    disk_fails_ = pass >= 15;  // Nobody wants what fails.
    EXPECT_NO_THROW(bytes_read_by_first_layer());
  }
  disk_fails_ = false;
  std::uint64_t bytes = 0;
  for (std::size_t pass = 0; pass < 30; ++pass) bytes += bytes_read_by_first_layer();
  EXPECT_GT(bytes, 0);
}

TEST_F(Split, PassesThatFetchExpertsCanComeBetween) {
  Model model = with_experts(6, 1200 * kKiB);
  const std::vector<std::int32_t> all(kExperts, 1);
  for (std::size_t pass = 0; pass < 6; ++pass) {
    run_experts(model, 2);
    const std::size_t table = pass % kTables;
    std::size_t count = 0;
    model.decoder().read_records(table, all, 20, 0, [&](const auto& ready) {
      for (const Decoder::Record& each : ready) {
        count += *static_cast<const float*>(each.parts[1].get()) ==
                 weights_[2 * table + 1][each.index * kMatrixValues];
      }
    });
    EXPECT_EQ(count, kExperts);
  }
}

TEST_F(Split, APromptGetsOnlyWhatItAsksForWhateverWasAnticipated) {
  for (const std::size_t on_gpu : {2, 20}) {
    Model model = with_experts(on_gpu, 8 * kMiB);
    for (std::size_t request = 0; request < 40; ++request) {
      // Mostly in order, and now and then another table or a split pass comes instead.
      if (request % 11 == 10) run_experts(model, 1);
      const std::size_t table = (request + request / 7) % kTables;
      std::vector<std::int32_t> uses(kExperts);
      std::vector<std::int32_t> given(kExperts);
      for (auto& each : uses) each = random_() % 8 > 0 ? 1 : 0;
      model.decoder().read_records(table, uses, 500, 0, [&](const auto& ready) {
        for (const Decoder::Record& each : ready) {
          given[each.index] += *static_cast<const float*>(each.parts[1].get()) ==
                               weights_[2 * table + 1][each.index * kMatrixValues];
        }
      });
      ASSERT_EQ(given, uses);
    }
  }
}

TEST_F(Split, APromptsNextTableCrossesTheLinkDuringOneBatchOfThisOne) {
  Model model = with_experts(2 * kExperts + 8, 8 * kMiB);
  const std::uint64_t before = moved(model, "to_device");
  const auto crossed = [&] { return (moved(model, "to_device") - before) / kExpertBytes; };
  std::size_t batches = 0;
  model.decoder().read_records(0, std::vector(kExperts, 9), 500, 0, [&](const auto& ready) {
    ++batches;
    EXPECT_EQ(ready.size(), kExperts);
    for (int i = 0; i < 5000 && crossed() == kExperts; ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_GT(crossed(), kExperts);
  });
  EXPECT_EQ(batches, 1);
}

TEST_F(Split, APromptsNextBlockArrivesWholeWhileThisOneIsInUse) {
  constexpr std::size_t kUnit = 8 * kKiB;
  constexpr std::size_t kBlockBytes = 24 * kUnit;
  constexpr std::size_t kBlocks = 12;
  std::vector<ParameterSpec> specs;
  Decoding decoding{.can_split = true};
  Blocks blocks(kBlocks);
  const auto path = folder_.write("zeros", std::string(kBlockBytes, 0));
  for (auto& block : blocks) {
    for (const std::size_t units : {4, 1, 1, 4, 14}) {
      const std::size_t elements = units * kUnit / sizeof(float);
      decoding.multiplied.push_back(block.emplace_back(specs.size()));
      specs.push_back({"weight", elements, DType::kFloat32, {{path, 0, elements}}});
    }
  }
  const Pool pool({{2 * kBlockBytes, 16 * kMiB, {folder_ / "scratch"}}},
                  hardware_with(std::make_unique<LateGpu>(), std::make_unique<LateDisk>()));
  Model model(pool, specs, {.blocks = blocks, .decoding = decoding});
  for (std::size_t block = 0; block + 1 < kBlocks; ++block) {
    std::vector<Lease> leases = model.weights().fetch_block(block, {});
    const std::size_t wanted = (block + 2) * kBlockBytes;
    for (int i = 0; i < 2000 && moved(model, "to_device") < wanted; ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    ASSERT_EQ(moved(model, "to_device"), wanted) << "in block " << block;
    while (!leases.empty()) leases.pop_back();
  }
}

TEST_F(Split, ExpertsThatRecurMoveToTheGpuAndAreReadOnce) {
  Model model = with_experts(6, 1200 * kKiB);
  const auto uses_the_host = [&] {
    const std::uint64_t before = moved(model, "host_products");
    model.splitter().begin(0);
    // Each has two pairs, so none goes to the link.
    for (std::size_t table = 0; table < kTables; ++table) queue_layer(model, table, {3, 7, 7, 3});
    model.splitter().end();
    expect_right_products();
    return moved(model, "host_products") > before;
  };
  EXPECT_TRUE(uses_the_host());
  std::size_t passes = 0;
  while (passes < 500 && uses_the_host()) ++passes;
  EXPECT_LT(passes, 500);
  EXPECT_EQ(moved(model, "disk_read"), 2 * kTables * kExpertBytes);
}

TEST_F(Split, AFailedReadIsAnErrorAtTheEndAndCanBeTriedAgain) {
  Model model = with_a_failing_disk();
  ASSERT_TRUE(model.splitter().begin(0));
  for (std::size_t table = 0; table < kTables; ++table) queue_layer(model, table, {1, 2});
  EXPECT_THROW(model.splitter().end(), StorageError);
  queued_.clear();
  disk_fails_ = false;
  for (std::size_t pass = 0; pass < 4; ++pass) run_experts(model, 4);
}

TEST_F(Split, APassThatIsCutShortKeepsItsErrorWhileAnotherThreadSplits) {
  Model model = with_a_failing_disk();
  ASSERT_TRUE(model.splitter().begin(0));
  queue_layer(model, 0, {1, 2});
  // This layer fetches its experts, of which it uses none.
  model.decoder().read_records(1, std::vector(kExperts, 0), 1, 0, [](const auto&) {});
  ASSERT_FALSE(model.splitter().is_splitting(0));
  queued_.clear();
  disk_fails_ = false;
  std::jthread([&] { run_experts(model, 1); }).join();
  EXPECT_THROW(model.splitter().end(), StorageError);
  run_experts(model, 1);
}

TEST_F(Split, ATimeoutReachesAPassThatWasCutShortThoughAnotherFindsItFirst) {
  Model model = with_experts(6, 1200 * kKiB);
  ASSERT_TRUE(model.splitter().begin(0));
  model.decoder().read_records(1, std::vector(kExperts, 0), 1, 0, [](const auto&) {});
  ASSERT_FALSE(model.splitter().is_splitting(0));
  // As when a replayed graph goes on asking.
  std::atomic_ref(gpu_->mailbox().gave_up) = 1;
  std::jthread([&] {
    ASSERT_TRUE(model.splitter().begin(0));
    EXPECT_THROW(model.splitter().end(), Error);
  }).join();
  EXPECT_THROW(model.splitter().end(), Error);
  run_experts(model, 1);
}

TEST_F(Split, ANegativeChoiceIsAnError) {
  Model model = with_experts(6, 8 * kMiB);
  model.splitter().begin(0);
  queue_layer(model, 0, {1, -1});
  EXPECT_THAT([&] { model.splitter().end(); }, throws<Error>("chose expert -1"));
}

TEST_F(Split, AWriteEndsTheSplitAndTheNextPassSeesIt) {
  Model model = with_matrices();
  const ParameterId id = first_in_ram(model);
  ASSERT_TRUE(model.splitter().begin(0));
  queue(model, {id, kDenseRows, 1, random_floats(kColumns, 1)});
  Lease lease = model.weights().fetch(id, Access::kWrite, {});
  EXPECT_FALSE(model.splitter().is_splitting(0));
  expect_right_products();
  weights_[id] = random_floats(weights_[id].size(), 99);
  std::memcpy(lease.get(), weights_[id].data(), weights_[id].size() * sizeof(float));
  model.splitter().end();
  EXPECT_FALSE(model.splitter().begin(0));
  lease.reset();
  run_matrices(model, 1);
}

TEST_F(Split, AModelThatIsArrangedForTrainingIsSplitToo) {
  Model model = with_matrices(6 * kDenseRows * kColumns * sizeof(float));
  std::vector<ParameterId> all(kDenseMatrices);
  std::iota(all.begin(), all.end(), 0);
  model.optimizer().prepare(all, DType::kFloat32);
  run_matrices(model, 2);
}

TEST_F(Split, ATrainedMixtureIsSplitDuringAPause) {
  Model model = with_experts(2 * kExperts, 16 * kMiB);
  std::vector<ParameterId> all(2 * kTables);
  std::iota(all.begin(), all.end(), 0);
  model.optimizer().prepare(all, DType::kFloat32);
  const auto homes = model.report().placement_bytes;
  std::size_t passes = 0;
  for (; passes < 5000 && !model.decoder().reads_records(0); ++passes) {
    for (std::size_t table = 0; table < kTables; ++table)
      model.decoder().note_whole_fetch(table, 1);
    model.begin_pass({1, 1, false});
  }
  EXPECT_GT(passes, 100) << "the link takes far less time over its stacks than the disk would";
  run_experts(model, 2);
  model.begin_pass({1, 1, true});
  EXPECT_EQ(model.report().placement_bytes, homes);
}

TEST_F(Split, OnlyItsOwnThreadAndStreamSplitAndOthersWaitToMoveWeights) {
  Model model = with_matrices();
  ASSERT_TRUE(model.splitter().begin(0));
  EXPECT_FALSE(model.splitter().is_splitting(1));
  std::atomic<bool> has_added = false;
  std::jthread other([&] {
    EXPECT_FALSE(model.splitter().is_splitting(0));
    model.add({{"late", 16, DType::kFloat32}}, {});
    has_added = true;
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  queue(model, {first_in_ram(model), kDenseRows, 1, random_floats(kColumns, 1)});
  EXPECT_FALSE(has_added);
  model.splitter().end();
  expect_right_products();
}

TEST_F(Split, APassThatIsLeftStopsByItselfAndStillReportsItsError) {
  Model model = with_experts(6, 8 * kMiB);
  for (std::size_t pass = 0; pass < 40; ++pass) {
    const bool fails = pass % 4 == 3;
    ASSERT_TRUE(model.splitter().begin(0));
    queue_layer(model, pass % kTables, {1, fails ? -1 : 9});
    model.splitter().leave();
    EXPECT_FALSE(model.splitter().is_splitting(0));
    const auto move_weights = [&] { model.add({{"late", 16, DType::kFloat32}}, {}); };
    if (pass % 5 == 0) std::jthread(move_weights).join();
    if (pass % 5 == 1) move_weights();
    if (fails) {
      EXPECT_THAT([&] { model.splitter().end(); }, throws<Error>("chose expert -1"));
      queued_.clear();
    } else {
      model.splitter().end();
      expect_right_products();
    }
  }
  // The model goes before this one has stopped.
  ASSERT_TRUE(model.splitter().begin(0));
  queue_layer(model, 0, {1, 2});
  model.splitter().leave();
}

TEST_F(Split, PassesThatAreLeftDoNotKeepAModelFromDecodingAgain) {
  Model model = with_matrices(6 * kDenseRows * kColumns * sizeof(float) - kPageBytes);
  model.begin_pass({1, 1, true});
  const ParameterId id = first_in_ram(model);
  ASSERT_FALSE(model.decoder().reads_rows(id));
  ASSERT_TRUE(model.splitter().begin(0));
  late_gpu().launch([] { std::this_thread::sleep_for(std::chrono::milliseconds(50)); });
  model.splitter().leave();
  for (int pass = 0; pass < 4; ++pass) model.begin_pass({1, 1, false});
  EXPECT_TRUE(model.decoder().reads_rows(id));
  model.splitter().end();
}

TEST_F(Split, PassesAreQueuedBehindOneThatWasLeftButOtherThreadsGetATurn) {
  Model model = with_routers(6);
  Splitter& splitter = model.splitter();
  EXPECT_FALSE(splitter.resume(0));
  ASSERT_TRUE(splitter.begin(0));
  std::promise<void> release = stall_the_gpu();
  std::size_t passes = 0;
  queue_layer(model, 0, {1, 2, 3, 4, 5, 6});  // As a short prompt would.
  do {
    EXPECT_TRUE(splitter.is_splitting(0));
    queue_token(model);
    splitter.leave();
    model.begin_pass({1, 1, false});
    EXPECT_TRUE(splitter.is_finishing());
    EXPECT_FALSE(splitter.resume(1));
    std::jthread([&] { EXPECT_FALSE(splitter.resume(0)); }).join();
  } while (++passes < 1000 && splitter.resume(0));
  release.set_value();
  splitter.end();
  expect_right_products();
  EXPECT_THAT(passes, testing::AllOf(testing::Gt(10), testing::Lt(100)));
  // Experts moved to the GPU meanwhile.
  EXPECT_LT(moved(model, "host_products"), passes * kTables * kChosen * kExpertBytes);
  EXPECT_GT(gpu_->mailbox().carried, 0);
}

TEST_F(Split, APassThatHasFailedIsNotResumed) {
  Model model = with_experts(6, 8 * kMiB);
  ASSERT_TRUE(model.splitter().begin(0));
  queue_layer(model, 0, {1, -1});
  gpu_->synchronize(0);
  std::promise<void> release = stall_the_gpu();
  model.splitter().leave();
  EXPECT_FALSE(model.splitter().is_finishing());
  EXPECT_FALSE(model.splitter().resume(0));
  release.set_value();
  EXPECT_THROW(model.splitter().end(), Error);
}

TEST_F(Split, TheGpuLooksUpRowsOfATableInRam) {
  const Decoding decoding{.looked_up = {0}, .can_split = true, .multiplied = {1, 2, 3, 4, 5}};
  constexpr std::size_t kValues = kDenseRows * kColumns;
  Model model = make(kDenseMatrices, kValues, decoding, 12 * kValues, 16 * kMiB, {});
  Floats found(2 * kColumns);
  const auto look_up = [&](const std::vector<std::int64_t>& rows) {
    model.splitter().begin(0);
    EXPECT_TRUE(model.splitter().look_up(0, 4 * kColumns, rows.data(), 2, found.data()));
    model.splitter().end();
  };
  look_up({kDenseRows - 1, 0});
  EXPECT_TRUE(
      std::ranges::equal(std::span(found).first(kColumns), std::span(weights_[0]).last(kColumns)));
  EXPECT_TRUE(
      std::ranges::equal(std::span(found).last(kColumns), std::span(weights_[0]).first(kColumns)));
  EXPECT_THAT([&] { look_up({0, kDenseRows}); }, throws<Error>("no row 1000"));
  EXPECT_THAT([&] { look_up({-1, 0}); }, throws<Error>("no row -1"));
}

TEST_F(Split, APassThatReadsTheDiskCannotBeLeft) {
  Model model = with_a_failing_disk();
  ASSERT_TRUE(model.splitter().begin(0));
  queue_layer(model, 0, {1, 2});
  EXPECT_THROW(model.splitter().leave(), StorageError);
}

TEST_F(Split, AModelThatFitsOnTheGpuIsNotSplit) {
  EXPECT_FALSE(with_matrices(32 * kMiB).splitter().begin(0));
}

TEST_F(Split, AnIdleModelUsesNoProcessorTime) {
  Model model = with_matrices();
  run_matrices(model, 1);
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 200);
}

TEST(RecordCache, ARecordThatIsBothCarriedAndPromotedTakesOneSlot) {
  constexpr std::size_t kBytes = kPageBytes;
  Processors processors(std::make_unique<LateGpu>(), select_cpu_kernels(), 1);
  Allocator allocator(processors);
  allocator.set_limit(Tier::kGpu, kMiB);
  const std::vector<std::size_t> sizes{4};
  RecordCache cache(processors, sizes, kBytes, allocator.allocate(Tier::kGpu, 2 * kBytes, true, ""),
                    {});
  const std::vector<std::byte> home(4 * kBytes);
  const auto homes = std::make_shared<std::vector<RecordCache::HomeInRam>>(
      1, RecordCache::HomeInRam{home.data(), kBytes});
  const std::vector<std::int32_t> uses{0, 0, 0, 1};
  const auto vacate_for = [&](std::size_t record) {
    return cache.vacate_for(0, {&record, 1}).value_or(RecordCache::Vacancy{});
  };
  const RecordCache::Vacancy late = vacate_for(3);
  cache.locate({.name = "table", .reader = nullptr, .uses = uses, .homes = homes});
  cache.promote();
  cache.await_transfers();
  cache.fill_vacancy(late, true);
  cache.promote();
  EXPECT_EQ(vacate_for(0).slot, late.slot);
  EXPECT_EQ(cache.shelf_of(0, 3), Tier::kGpu);
}

TEST(Crew, RunsEachTaskOnce) {
  Crew crew(4);
  for (std::size_t count = 0; count < 300; ++count) {
    std::vector<int> runs(count);
    crew.run(count, [&](std::size_t task) { ++runs[task]; });
    ASSERT_THAT(runs, testing::Each(1));
  }
}

TEST(Crew, AnErrandThatBlocksHoldsUpNoTask) {
  Crew crew(3);
  std::promise<void> release;
  crew.delegate([released = release.get_future().share()] { released.wait(); });
  std::atomic<std::size_t> done = 0;
  crew.run(100, [&](std::size_t) { ++done; });
  EXPECT_EQ(done, 100);
  EXPECT_TRUE(crew.has_errand());
  release.set_value();
  while (crew.has_errand()) std::this_thread::yield();
}

TEST(Balance, BothSidesComeToFinishTogetherAndRecoverFromAStall) {
  Balance balance;
  const auto settle = [&](double link_rate, double cores_rate) {
    for (int product = 0; product < 3000; ++product) {
      const std::size_t bytes = balance.for_gpu(8) * kMiB;
      balance.note_link(bytes, static_cast<double>(bytes) / link_rate);
      balance.note_cores(8 * kMiB - bytes, static_cast<double>(8 * kMiB - bytes) / cores_rate);
    }
    return balance.for_gpu(8);
  };
  EXPECT_EQ(settle(45e9, 75e9), 3);
  EXPECT_LE(settle(1e9, 75e9), 1);
  EXPECT_EQ(settle(75e9, 25e9), 6);
}

}  // namespace
}  // namespace overspill::split_test
