#include <gtest/gtest.h>

#include <cerrno>
#include <cstring>
#include <numeric>
#include <thread>

#include "base/bytes.h"
#include "base/checksum.h"
#include "checkpoint/checkpoint_file.h"
#include "engine/model.h"
#include "fakes.h"
#include "overspill/error.h"
#include "placement/decoding_placement.h"
#include "placement/sparse_choice.h"
#include "records/record_cache.h"

namespace overspill::records_test {
namespace {

constexpr std::size_t kTables = 3;
constexpr std::size_t kRecords = 16;
constexpr std::size_t kWidth = 4 * kKiB;
constexpr std::size_t kVectorBytes = kWidth * sizeof(float);
constexpr std::size_t kStagingBytes = 128 * kKiB;

// Tables of stacked records in one file, computed on by a late GPU or by the CPU.
class Records : public testing::TestWithParam<bool> {
 protected:
  static float value_of(std::size_t table, std::size_t record) {
    return static_cast<float>(100 * table + record);
  }

  // On the GPU, `far` more records fit in RAM.
  Model make(std::size_t near, std::size_t far, LateDisk::Fault fault = {}) {
    std::vector<float> values;
    for (std::size_t i = 0; i < kTables * kRecords; ++i) {
      values.insert(values.end(), kWidth, value_of(i / kRecords, i % kRecords));
    }
    const auto path = folder_.write("stacks", bytes_of(values));
    std::vector<ParameterSpec> specs;
    Decoding decoding;
    for (std::size_t table = 0; table < kTables; ++table) {
      const FileRange range{path, table * kRecords * kVectorBytes, kRecords * kWidth};
      specs.push_back({"stack", range.elements, DType::kFloat32, {range}});
      decoding.tables.push_back({"table", kRecords, 2, {table}});
    }
    return make(specs, decoding, near * kVectorBytes, far * kVectorBytes, std::move(fault));
  }

  Model make(const std::vector<ParameterSpec>& specs, const Decoding& decoding,
             std::size_t near_bytes, std::size_t far_bytes, LateDisk::Fault fault = {}) {
    auto gpu = GetParam() ? std::make_unique<LateGpu>() : nullptr;
    gpu_ = gpu.get();
    // Below this, no RAM budget is accepted.
    const std::size_t ram = std::max(512 * kKiB + (gpu ? 0 : 2 * kVectorBytes),
                                     kStagingBytes + (gpu ? far_bytes : near_bytes));
    const Pool pool({{near_bytes, ram, {folder_ / "scratch"}}},
                    hardware_with(std::move(gpu), std::make_unique<LateDisk>(std::move(fault))));
    return {pool, specs, {.decoding = decoding}};
  }

  static std::string_view bytes_of(const std::vector<float>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
  }

  // Checks the values when the queued work runs, and returns how many records came.
  std::size_t use(Model& model, std::size_t table, const std::vector<std::int32_t>& uses) {
    std::size_t count = 0;
    model.decoder().read_records(table, uses, 1, 0, [&](const auto& ready) {
      for (const Decoder::Record& record : ready) {
        count += uses[record.index];
        const auto check = [table, index = record.index, part = record.parts[0].get()] {
          EXPECT_EQ(static_cast<const float*>(part)[0], value_of(table, index));
          EXPECT_EQ(static_cast<const float*>(part)[kWidth - 1], value_of(table, index));
        };
        gpu_ != nullptr ? gpu_->launch(check) : check();
      }
    });
    return count;
  }

  // By resuming from a checkpoint of nothing.
  void empty_the_cache(Model& model) {
    const std::string path = folder_ / "checkpoint";
    if (!std::filesystem::exists(path)) CheckpointWriter(path).commit("nothing");
    model.checkpoints().restore({}, {}, CheckpointReader(path), 0);
  }

  static std::size_t records_read(const Model& model) {
    return model.report().moved_bytes["disk_read"] / kVectorBytes;
  }

  TemporaryFolder folder_;
  LateGpu* gpu_ = nullptr;
};

TEST_P(Records, EachThatIsAskedForComesOnceWithItsOwnValues) {
  for (const std::size_t near : {1, 5, 40}) {
    Model model = make(near, 0);
    std::mt19937 random(near);
    for (std::size_t request = 0; request < 45; ++request) {
      std::vector<std::int32_t> uses(kRecords);
      for (auto& each : uses) each = random() % (1 + request % 5) == 0 ? 1 : 0;
      const std::size_t before = records_read(model);
      const auto wanted = static_cast<std::size_t>(std::ranges::count(uses, 1));
      EXPECT_EQ(use(model, request % kTables, uses), wanted);
      EXPECT_LE(records_read(model) - before, wanted);
    }
  }
}

TEST_P(Records, ACycleLargerThanTheCacheStillHits) {
  Model model = make(GetParam() ? 4 : 36, 32);
  const std::vector<std::int32_t> all(kRecords, 1);
  std::size_t before = 0;
  for (std::size_t pass = 0; pass < 6; ++pass) {
    before = records_read(model);
    for (std::size_t table = 0; table < kTables; ++table) use(model, table, all);
  }
  EXPECT_LT(records_read(model) - before, kTables * kRecords * 3 / 4);
}

TEST_P(Records, ALongPromptKeepsWhatIsCachedForItsLaterLayers) {
  constexpr std::size_t kBytes = 4 * kMiB;
  constexpr std::size_t kElements = kRecords * kBytes / sizeof(float);
  const auto path = folder_.write("zeros", "");
  std::filesystem::resize_file(path, kRecords * kBytes);
  Decoding decoding;
  for (std::size_t table = 0; table < 6; ++table) {
    decoding.tables.push_back({"table", kRecords, 2, {table}});
  }
  const ParameterSpec spec{"stack", kElements, DType::kFloat32, {{path, 0, kElements}}};
  Model model = make(std::vector(6, spec), decoding, 80 * kBytes, 8 * kBytes);
  const auto read_by_a_prompt = [&] {
    const std::size_t before = model.report().moved_bytes["disk_read"];
    for (std::size_t table = 0; table < 6; ++table) {
      model.decoder().read_records(table, std::vector(kRecords, 9), 500, 0, [](const auto&) {});
    }
    return (model.report().moved_bytes["disk_read"] - before) / kBytes;
  };
  EXPECT_EQ(read_by_a_prompt(), 96);
  EXPECT_LT(read_by_a_prompt(), 66);
}

TEST_P(Records, AFailedOrAbandonedRequestLeavesNothingWrongBehind) {
  std::atomic<int> reads_until_failure = 5;
  Model model = make(6, 0, [&](IoOperation&) {
    return --reads_until_failure == 0 ? std::optional<std::int64_t>(-EIO) : std::nullopt;
  });
  const std::vector<std::int32_t> all(kRecords, 1);
  EXPECT_THROW(use(model, 0, all), StorageError);
  const auto give_up = [](const auto&) { throw std::runtime_error("given up"); };
  EXPECT_THAT([&] { model.decoder().read_records(1, all, 1, 0, give_up); },
              throws<std::runtime_error>("given up"));
  for (std::size_t table = 0; table < kTables; ++table) EXPECT_EQ(use(model, table, all), kRecords);
}

TEST_P(Records, NoneIsKeptPastARestore) {
  Model model = make(40, 0);
  const std::vector<std::int32_t> all(kRecords, 1);
  for (std::size_t table = 0; table < kTables; ++table) {
    use(model, table, all);
    empty_the_cache(model);
    const std::size_t before = records_read(model);
    const std::size_t served = use(model, table, all);
    EXPECT_EQ(records_read(model) - before, served);
  }
}

TEST_P(Records, AnotherThreadMovesNothingWhileARequestIsOpen) {
  Model model = make(2, 0);
  const std::jthread saver([&](const std::stop_token& token) {
    while (!token.stop_requested()) {
      model.checkpoints().save({}, nullptr, 0);
      empty_the_cache(model);
      model.count_callers(0, 0);
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  });
  const std::vector<std::int32_t> all(kRecords, 1);
  for (std::size_t request = 0; request < 12; ++request) {
    EXPECT_EQ(use(model, request % kTables, all), kRecords);
  }
}

TEST_P(Records, ARequestThatItsOwnThreadCutsShortNeverSeemsFinished) {
  Model model = make(2, 0);
  const std::vector<std::int32_t> all(kRecords, 1);
  std::vector<float> zeros(kRecords * kWidth);
  const auto write = [&](const auto&) { model.weights().write(2, {zeros.data()}, 0); };
  EXPECT_THAT([&] { model.decoder().read_records(0, all, 1, 0, write); },
              throws<Error>("were moved"));
  const auto restore = [&](const auto&) { empty_the_cache(model); };
  EXPECT_THAT([&] { model.decoder().read_records(0, all, 1, 0, restore); },
              throws<Error>("cannot be restored"));
  const auto ask_again = [&](const auto&) { use(model, 1, all); };
  EXPECT_THAT([&] { model.decoder().read_records(0, all, 1, 0, ask_again); },
              throws<Error>("another layer's"));
  EXPECT_EQ(use(model, 1, all), kRecords);
}

TEST_P(Records, NeuronsGiveTheSameBitsThroughAnyCacheAndDamageIsFound) {
  constexpr std::size_t kNeurons = 600;
  constexpr std::size_t kNarrow = 200;  // So that records share pages.
  std::mt19937 random(0);
  const auto noise = [&](std::size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return values;
  };
  std::vector<float> records = noise(padded(kNeurons * 2 * kNarrow * 4) / 4);
  const std::vector<float> inputs = noise(2 * kNarrow);
  const std::vector<float> scores = noise(2 * kNeurons);
  PackedNeurons pack{folder_.write("pack", bytes_of(records)), 0, 2 * kNarrow * 4, kNarrow};
  pack.predicted = true;
  for (std::size_t i = 0; i < 2 * kNeurons; ++i) {
    pack.checksums.push_back(checksum(std::as_bytes(std::span(&records[i * kNarrow], kNarrow))));
  }
  std::vector<std::int32_t> uses(kNeurons);
  std::vector<double> expected(2 * kNarrow);
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] <= 0) continue;
    ++uses[i % kNeurons];
    const float* record = &records[i % kNeurons * 2 * kNarrow];
    const std::size_t row = i / kNeurons * kNarrow;
    const double fired = std::inner_product(record, record + kNarrow, &inputs[row], 0.0);
    for (std::size_t j = 0; j < kNarrow; ++j) {
      expected[row + j] += std::max(fired, 0.0) * record[kNarrow + j];
    }
  }
  const auto run = [&](std::size_t near_bytes) {
    Model model = make({}, {.tables = {{"layer", kNeurons, 1, {}, pack}}}, near_bytes, 0);
    std::vector<float> outputs;
    for (std::size_t repeat = 0; repeat < 2; ++repeat) {
      std::vector<float> factors = scores;
      outputs.assign(2 * kNarrow, 0);
      std::vector<double> totals(outputs.size());
      void* to = gpu_ != nullptr ? static_cast<void*>(totals.data()) : outputs.data();
      model.decoder().apply_neurons(0, uses,
                                    {2, inputs.data(), factors.data(), nullptr, nullptr, to}, 0);
      if (gpu_ == nullptr) continue;
      gpu_->synchronize(0);
      outputs.assign(totals.begin(), totals.end());
    }
    return outputs;
  };
  const std::vector<float> outputs = run(kMiB + kStagingBytes);
  EXPECT_THAT(outputs, testing::Pointwise(testing::FloatNear(2e-3F), expected));
  EXPECT_EQ(run(8 * kKiB), outputs);

  const auto used = static_cast<std::size_t>(std::ranges::find(uses, 2) - uses.begin());
  records[(2 * used + 1) * kNarrow] += 1;
  folder_.write("pack", bytes_of(records));
  EXPECT_THAT([&] { run(8 * kKiB); },
              throws<FormatError>("damaged at neuron " + std::to_string(used)));
}

INSTANTIATE_TEST_SUITE_P(OnGpu, Records, testing::Bool());

class CountingReader final : public RecordReader {
 public:
  void read(std::vector<Target> targets, Arrived arrived) override {
    count += targets.size();
    if (!targets.empty()) thread_.submit([=] { arrived(targets, nullptr); });
  }

  std::atomic<std::size_t> count = 0;

 private:
  Workers thread_{"reader", 1};
};

TEST(RecordCache, PromptsLeaveEachTableAnEqualShareOfTheGpu) {
  // Half of the slots are for what passes through.
  constexpr std::size_t kSlotBytes = 2 * kMiB;
  constexpr std::size_t kBytes = 128 * kSlotBytes;
  const std::vector<std::size_t> sizes(4, 96);
  Processors processors(std::make_unique<LateGpu>(), select_cpu_kernels(), 2);
  Allocator allocator(processors);
  allocator.set_limit(Tier::kGpu, kBytes);
  const auto reader = std::make_shared<CountingReader>();
  RecordCache cache(processors, sizes, kSlotBytes,
                    allocator.allocate(Tier::kGpu, kBytes, false, ""), {});
  const std::vector<std::int32_t> uses(96, 9);
  std::vector<std::size_t> reads(sizes.size());
  for (std::size_t request = 0; request < 3 * sizes.size(); ++request) {
    const std::size_t table = request % sizes.size();
    cache.begin({"table", reader, table, uses, 500});
    while (!cache.next().empty()) {
    }
    processors.synchronize(0);
    reads[table] = reader->count.exchange(0);
  }
  EXPECT_THAT(reads, testing::Each(testing::Le(96 - 16)));
}

// The shapes of an 8B Llama, with its embedding first and its head last.
Workload llama_for_decoding(Tier tier) {
  Workload workload{{{1002 * kMiB}}, {{0}}, tier};
  for (std::size_t layer = 0; layer < 32; ++layer) {
    auto& block = workload.blocks.emplace_back();
    for (const std::size_t mebibytes : {32, 8, 8, 32, 112, 112, 112}) {
      block.push_back(workload.parameters.size());
      workload.parameters.push_back({mebibytes * kMiB});
    }
  }
  workload.blocks.push_back({workload.parameters.size()});
  workload.parameters.push_back({1002 * kMiB});
  describe_decoding({.looked_up = {0}}, workload);
  return workload;
}

TEST(DecodingPlacement, KeepsToAnyBudgetAndLosesLittleOfItToTheWindow) {
  const Workload workload = llama_for_decoding(Tier::kGpu);
  for (std::size_t budget = least_compute_bytes(workload); budget < 16 * kGiB;
       budget += 333 * kMiB) {
    const Placement placement = place(workload, budget, 64 * kGiB);
    std::size_t resident = 0;
    for (std::size_t id = 0; id < workload.parameters.size(); ++id) {
      const Tier home = placement.parameters[id].weight;
      EXPECT_NE(home, Tier::kDisk);
      resident += home == Tier::kGpu ? workload.parameters[id].weight_bytes : 0;
    }
    EXPECT_LE(resident + placement.window_bytes, budget);
    EXPECT_GE(placement.window_bytes, largest_transit_bytes(workload, placement, Use::kEveryToken));
    if (budget < 2 * kGiB || placement.window_bytes == 0) continue;
    EXPECT_GT(resident, budget - 700 * kMiB);
    EXPECT_EQ(placement.parameters[0].weight, Tier::kRam);
  }
}

TEST(DecodingPlacement, APromptsNextBlockHasRoomToArriveIfTokensAreSplit) {
  Workload workload = llama_for_decoding(Tier::kGpu);
  for (auto& needs : workload.parameters) needs.can_split = needs.use == Use::kEveryToken;
  const Placement placement = place(workload, 9 * kGiB, 64 * kGiB);
  EXPECT_GE(placement.window_bytes,
            2 * largest_transit_bytes(workload, placement, Use::kEveryToken));
}

TEST(DecodingPlacement, WholeLayersOfExpertsMoveToTheGpuIfRamIsALittleShort) {
  Workload workload{{{100 * kMiB}}, {}, Tier::kGpu};
  Decoding decoding{.looked_up = {0}};
  for (std::size_t layer = 0; layer < 16; ++layer) {
    decoding.tables.push_back({"layer", 64, 4, {2 * layer + 1, 2 * layer + 2}});
    workload.parameters.insert(workload.parameters.end(), {{128 * kMiB}, {64 * kMiB}});
  }
  describe_decoding(decoding, workload);
  const auto layers_on_gpu = [&](std::size_t ram_bytes, bool reads_disk) {
    const Placement placement = place(workload, 2 * kGiB, ram_bytes);
    TierBytes held{placement.near_cache_bytes + placement.window_bytes, placement.far_cache_bytes};
    std::size_t count = 0;
    for (std::size_t id = 0; id < workload.parameters.size(); ++id) {
      held[index_of(placement.parameters[id].weight)] += workload.parameters[id].weight_bytes;
      if (id % 2 == 0) continue;
      EXPECT_EQ(placement.parameters[id].weight, placement.parameters[id + 1].weight);
      count += placement.parameters[id].weight == Tier::kGpu ? 1 : 0;
    }
    EXPECT_LE(held[index_of(Tier::kGpu)], 2 * kGiB);
    EXPECT_LE(held[index_of(Tier::kRam)], ram_bytes);
    EXPECT_EQ(held[index_of(Tier::kDisk)] > 100 * kMiB, reads_disk);
    return count;
  };
  EXPECT_EQ(layers_on_gpu(4 * kGiB, false), 0);
  EXPECT_EQ(layers_on_gpu(3 * kGiB - kMiB, false), 1);
  EXPECT_EQ(layers_on_gpu(2500 * kMiB, false), 4);
  EXPECT_EQ(layers_on_gpu(1500 * kMiB, true), 0);
}

TEST(Tables, MayAssumeOnlyWeightsThatExist) {
  Workload workload{{{kMiB}}, {}, Tier::kRam};
  const Decoding decoding{.tables = {{"layer", 1, 1, {0}, PackedNeurons{"", 0, 0, 1024}, {1}}}};
  EXPECT_THAT([&] { describe_decoding(decoding, workload); },
              throws<Error>("there is no parameter 1"));
}

TEST(SparseChoice, FollowsSparsityAndTheDisk) {
  Workload workload{{{400 * kMiB}, {400 * kMiB}}, {}, Tier::kRam};
  describe_decoding({.tables = {{"layer", 102400, 1, {1}, PackedNeurons{"", 0, 0, 1024}}}},
                    workload);
  const std::array sparse{0.05, 0.08, 0.12};
  const std::array busy{0.6, 0.8, 0.9};
  const double rate = 1e9;
  EXPECT_TRUE((SparseChoice{workload, 400 * kMiB, sparse}.favours_records(rate, 1e5)));
  EXPECT_FALSE((SparseChoice{workload, 400 * kMiB, busy}.favours_records(rate, 1e5)));
  EXPECT_FALSE((SparseChoice{workload, 400 * kMiB, sparse}.favours_records(rate, 1e3)));
  EXPECT_FALSE((SparseChoice{workload, 800 * kMiB, sparse}.favours_records(rate, 1e9)));
  EXPECT_NEAR((SparseChoice{workload, 440 * kMiB, sparse}.missed_records()), 0.02 * 102400, 1e-6);
}

}  // namespace
}  // namespace overspill::records_test
