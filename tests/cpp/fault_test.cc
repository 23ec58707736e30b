// A step and a save, with each of their I/O calls spoiled in turn.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <fstream>
#include <future>
#include <latch>
#include <optional>
#include <sstream>
#include <string_view>
#include <tuple>

#include "base/bytes.h"
#include "checkpoint/checkpoint_file.h"
#include "engine/model.h"
#include "fakes.h"
#include "overspill/error.h"
#include "system_calls.h"

namespace overspill::fault_test {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kElements = 5000;
constexpr std::array<ParameterId, 2> kIds{0, 1};

// Weights, gradients and state are on disk, but for `home_bytes` of them. A weight's gradient is
// the weight itself.
class SpilledJob {
 public:
  SpilledJob(const TemporaryFolder& folder, bool with_gpu, std::size_t home_bytes = 0)
      : path_(folder / "run/checkpoint"), model_(make_model(folder, with_gpu, home_bytes)) {
    std::vector<float> values(kElements);
    for (const ParameterId id : kIds) {
      for (std::size_t i = 0; i < kElements; ++i) values[i] = static_cast<float>(id + i % 97) - 40;
      model_.weights().write(id, {values.data()}, 0);
    }
    model_.optimizer().prepare(kIds);
  }

  [[nodiscard]] int steps() const { return steps_; }

  void step() {
    std::vector<ParameterStep> updates;
    for (const ParameterId id : kIds) {
      model_.gradients().clear(id);
      const Lease weight = model_.weights().fetch(id, Access::kRead, {});
      model_.gradients().accumulate(id, weight.get(), 0);
      updates.push_back({id, {.lr = 0.5, .step = steps_ + 1}});
    }
    model_.optimizer().step(updates, 0);
    ++steps_;
  }

  void use_weights() { model_.weights().fetch_block(0, {}); }

  void save() {
    CheckpointWriter writer(path_);
    std::ostringstream manifest;
    manifest << steps_;
    for (const Section& each : model_.checkpoints().save(contents(), &writer, 0)) {
      manifest << ' ' << each.offset << ' ' << each.bytes << ' ' << each.checksum;
    }
    writer.commit(manifest.str());
  }

  void resume() {
    const CheckpointReader reader(path_);
    std::istringstream manifest(reader.manifest());
    manifest >> steps_;
    std::vector<Section> sections(contents().size());
    for (Section& each : sections) manifest >> each.offset >> each.bytes >> each.checksum;
    model_.checkpoints().restore(contents(), sections, reader, 0);
  }

  std::vector<float> weights_after_three_steps() {
    while (steps_ < 3) step();
    const auto values = model_.checkpoints().snapshot(kIds, Field::kWeight);
    const auto* first = static_cast<const float*>(values.get());
    return {first, first + kIds.size() * kElements};
  }

 private:
  static Model make_model(const TemporaryFolder& folder, bool with_gpu, std::size_t home_bytes) {
    const std::size_t window = 2 * padded(kElements * sizeof(float));
    const Pool pool(
        {{window, 512 * kKiB + home_bytes + (with_gpu ? 0 : window), {folder / "scratch"}}},
        hardware_with(with_gpu ? std::make_unique<LateGpu>() : nullptr,
                      std::make_unique<LateDisk>()));
    return {pool, {{"first", kElements}, {"second", kElements}}, {.blocks = {{0, 1}}}};
  }

  static std::vector<Values> contents() {
    return {{"weights", {0, 1}, Field::kWeight},
            {"first moments", {0, 1}, Field::kExpAvg},
            {"second moments", {0, 1}, Field::kExpAvgSq}};
  }

  std::string path_;
  Model model_;
  int steps_ = 0;
};

// Returns whether it ended without a StorageError. Anything else thrown fails the test.
bool succeeds(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const StorageError&) {
    return false;
  }
}

class Faults : public testing::Test {
 protected:
  // Returns the step that the checkpoint was at.
  int expect_a_good_checkpoint(const TemporaryFolder& folder) {
    SpilledJob resumed(folder, false);
    resumed.resume();
    const int steps = resumed.steps();
    EXPECT_EQ(resumed.weights_after_three_steps(), expected_);
    EXPECT_TRUE(fs::is_empty(folder / "scratch"));
    return steps;
  }

  TemporaryFolder reference_folder_;
  std::vector<float> expected_ = SpilledJob(reference_folder_, false).weights_after_three_steps();
};

constexpr int kShort = -1;

// Spoils the call to `name` whose turn it is, with an errno value or by making it short. Bytes that
// could not be read stay unreadable, since a failed prefetch is silent until they are needed. The
// job needs all that it prefetches.
class OneFault {
 public:
  OneFault(std::string_view name, int turn, int code)
      : name_(name), calls_left_(turn), code_(code) {}

  int operator()(SystemCall& call) {
    if (spoiled_) return rereads_bad_bytes(call) ? code_ : 0;
    if (call.name != name_ || calls_left_-- > 0) return 0;
    spoiled_ = call;
    is_probe_ = call.name == "access" || (call.name == "pread" && is_empty(call.descriptor));
    if (code_ != kShort) return code_;
    call.bytes = std::min(call.bytes, kPageBytes);
    return 0;
  }

  [[nodiscard]] bool has_struck() const { return spoiled_.has_value(); }
  // A failed probe of what the system supports only selects a fallback.
  [[nodiscard]] bool is_harmless() const { return code_ == kShort || is_probe_; }

 private:
  static bool is_empty(int descriptor) {
    struct stat file {};
    return fstat(descriptor, &file) == 0 && file.st_size == 0;
  }

  [[nodiscard]] bool rereads_bad_bytes(const SystemCall& call) const {
    return spoiled_ && !is_harmless() && spoiled_->name == "pread" && call.name == "pread" &&
           call.descriptor == spoiled_->descriptor &&
           call.offset < spoiled_->offset + spoiled_->bytes &&
           spoiled_->offset < call.offset + call.bytes;
  }

  std::string_view name_;
  int calls_left_;
  int code_;
  std::optional<SystemCall> spoiled_;
  bool is_probe_ = false;
};

class EveryCall : public Faults, public testing::WithParamInterface<std::tuple<int, bool>> {
 protected:
  // Returns whether a step and a save make that many calls to `name`.
  bool spoil(std::string_view name, int turn) {
    SCOPED_TRACE(testing::Message() << name << ' ' << turn);
    const auto [code, with_gpu] = GetParam();
    const TemporaryFolder folder;
    SpilledJob job(folder, with_gpu);
    job.step();
    job.save();
    OneFault fault(name, turn, code);
    bool saved = false;
    {
      const Interception interception(std::ref(fault));
      saved = succeeds([&] {
        job.step();
        job.save();
      });
    }
    if (!fault.has_struck()) return false;

    EXPECT_EQ(saved, fault.is_harmless());
    EXPECT_GE(expect_a_good_checkpoint(folder), saved ? 2 : 1);
    EXPECT_EQ(std::distance(fs::directory_iterator(folder / "run"), {}), 1);
    const bool went_on = succeeds([&] { EXPECT_EQ(job.weights_after_three_steps(), expected_); });
    EXPECT_TRUE(went_on || !saved);
    return true;
  }
};

// Each kind of call is counted apart, so that the varying number of prefetches shifts no other.
TEST_P(EveryCall, FailsInTurnAndNothingSavedIsLost) {
  int calls = 0;
  for (const char* name : {"access", "fallocate", "fsync", "linkat", "pread", "pwrite", "rename"}) {
    int turn = 0;
    while (!HasFailure() && spoil(name, turn)) ++turn;
    EXPECT_GT(turn, 0) << name;
    calls += turn;
  }
  EXPECT_GT(calls, 40);
}

INSTANTIATE_TEST_SUITE_P(Fault, EveryCall,
                         testing::Combine(testing::Values(ENOSPC, EIO, kShort), testing::Bool()));

// The GPU makes a gradient only when told. The disk refuses it, after giving a save time to return.
class LateGradient : public testing::Test {
 protected:
  LateGradient() {
    model_.weights().write(0, {std::vector<float>(kElements).data()}, 0);
    model_.optimizer().prepare({{0}});
    gpu_->launch([this] { may_compute_.wait(); });
    model_.gradients().accumulate(0, gradient_.data(), 0);
  }

  void step() { model_.optimizer().step({{{0, {.lr = 0.5, .step = 1}}}}, 0); }

  bool saves() {
    may_compute_.count_down();
    CheckpointWriter writer(folder_ / "checkpoint");
    const std::vector<Values> weights{{"weight", {0}, Field::kWeight}};
    const bool saved = succeeds([&] { model_.checkpoints().save(weights, &writer, 0); });
    returned_.set_value();
    return saved;
  }

  LateDisk::Fault refusing() {
    return [this, returned = returned_.get_future().share()](const IoOperation& call) {
      if (!call.is_write || *reinterpret_cast<const float*>(call.data) != gradient_.front()) {
        return std::optional<std::int64_t>();
      }
      returned.wait_for(std::chrono::milliseconds(500));
      return std::optional<std::int64_t>(-ENOSPC);
    };
  }

  TemporaryFolder folder_;
  std::vector<float> gradient_ = std::vector<float>(kElements, 7);
  std::latch may_compute_{1};
  std::promise<void> returned_;
  LateGpu* gpu_ = new LateGpu;
  Model model_{
      Pool({{2 * padded(kElements * sizeof(float)), 512 * kKiB, {folder_ / "scratch"}}},
           hardware_with(std::unique_ptr<Gpu>(gpu_), std::make_unique<LateDisk>(refusing()))),
      {{"first", kElements}, {"second", kElements}},
      {.blocks = {{0, 1}}}};
};

TEST_F(LateGradient, ThatIsLostFailsTheSave) { EXPECT_FALSE(saves()); }

TEST_F(LateGradient, ThatIsLostAfterItsUpdateFailsTheSave) {
  step();
  EXPECT_FALSE(saves());
}

TEST_F(LateGradient, ThatIsClearedAfterTheStepIsNeverWritten) {
  step();
  model_.gradients().clear(0);
  EXPECT_TRUE(saves());
  EXPECT_NO_THROW(model_.pool().synchronize());
}

// A disk that keeps only what was synced when its power is cut.
class VolatileDisk {
 public:
  VolatileDisk(int calls_before_the_cut, bool has_unnamed_files)
      : calls_left_(calls_before_the_cut), has_unnamed_files_(has_unnamed_files) {}

  int operator()(const SystemCall& call) {
    if (call.name == "access") return has_unnamed_files_ ? 0 : ENOENT;
    if (calls_left_-- <= 0) return EIO;
    struct stat file {};
    fstat(call.descriptor, &file);
    if (call.name == "pwrite") unsynced_[file.st_ino].emplace_back(call.offset, call.bytes);
    if (call.name == "fsync") unsynced_.erase(file.st_ino);
    if (call.name == "fsync" && S_ISDIR(file.st_mode)) rename_is_unsynced_ = false;
    rename_is_unsynced_ |= call.name == "rename";
    return 0;
  }

  [[nodiscard]] bool rename_is_unsynced() const { return rename_is_unsynced_; }

  void lose_unsynced_writes(const std::string& path) {
    struct stat file {};
    stat(path.c_str(), &file);
    std::fstream contents(path, std::ios::in | std::ios::out | std::ios::binary);
    for (const auto& [offset, bytes] : unsynced_[file.st_ino]) {
      contents.seekp(static_cast<std::streamoff>(offset)) << std::string(bytes, '\0');
    }
  }

 private:
  int calls_left_;
  bool has_unnamed_files_;
  bool rename_is_unsynced_ = false;
  std::map<ino_t, std::vector<std::pair<std::uint64_t, std::size_t>>> unsynced_;
};

class PowerLoss : public Faults, public testing::WithParamInterface<bool> {};

TEST_P(PowerLoss, AtEveryCallOfASaveLeavesTheLastCompleteCheckpoint) {
  for (int turn = 0; !HasFailure(); ++turn) {
    SCOPED_TRACE(turn);
    const TemporaryFolder folder;
    const std::string path = folder / "run/checkpoint";
    SpilledJob job(folder, false);
    job.step();
    job.save();
    job.step();
    fs::create_hard_link(path, folder / "earlier");
    VolatileDisk disk(turn, GetParam());
    bool saved = false;
    {
      const Interception cut(std::ref(disk));
      saved = succeeds([&] { job.save(); });
    }
    disk.lose_unsynced_writes(path);
    // A rename that was not synced may have reached the disk, or not.
    EXPECT_GE(expect_a_good_checkpoint(folder), saved ? 2 : 1);
    if (disk.rename_is_unsynced()) fs::rename(folder / "earlier", path);
    EXPECT_GE(expect_a_good_checkpoint(folder), saved ? 2 : 1);
    if (!saved) continue;
    EXPECT_GT(turn, 15);
    break;
  }
}

INSTANTIATE_TEST_SUITE_P(WithUnnamedFiles, PowerLoss, testing::Bool());

TEST_F(Faults, HomesInRamAreSavedAndRestoredPastTheirCopiesOnTheGpu) {
  const TemporaryFolder folder;
  SpilledJob job(folder, true, 256 * kKiB);
  job.step();
  job.save();
  EXPECT_EQ(expect_a_good_checkpoint(folder), 1);
  job.step();
  job.use_weights();
  job.resume();
  EXPECT_EQ(job.weights_after_three_steps(), expected_);
}

// The weights fill the RAM, until training sends some to a disk on which this call fails.
class Arranging : public testing::TestWithParam<const char*> {};

TEST_P(Arranging, ThatFailsPartOfTheWayLeavesTheEngineAsItWas) {
  constexpr std::size_t kLarge = 32 * kKiB;
  const std::vector<ParameterId> ids{0, 1, 2, 3, 4, 5};
  const auto sum_of_firsts = [&](Model& model) {
    float sum = 0;
    for (const ParameterId id : ids) {
      sum += *static_cast<float*>(model.weights().fetch(id, Access::kRead, {}).get());
    }
    return sum;
  };
  int turn = 0;
  for (; !HasFailure(); ++turn) {
    SCOPED_TRACE(turn);
    const TemporaryFolder folder;
    const Pool pool({{0, kMiB, {folder / "scratch"}}},
                    hardware_with(nullptr, std::make_unique<LateDisk>()));
    Model model(pool, std::vector<ParameterSpec>(ids.size(), {"weight", kLarge}), {});
    for (const ParameterId id : ids) {
      std::vector<float> values(kLarge, static_cast<float>(id));
      model.weights().write(id, {values.data()}, 0);
    }
    const auto before = model.report().placement_bytes;
    {
      int calls_left = turn;
      const Interception full([&](SystemCall& call) {
        return call.name == GetParam() && calls_left-- <= 0 ? ENOSPC : 0;
      });
      if (succeeds([&] { model.optimizer().prepare(ids); })) break;
      EXPECT_EQ(model.report().placement_bytes, before);
      EXPECT_EQ(model.optimizer().state_bytes(), 0);
      EXPECT_EQ(sum_of_firsts(model), 15);
    }
    model.optimizer().prepare(ids);
    EXPECT_EQ(sum_of_firsts(model), 15);
  }
  EXPECT_GT(turn, 1);
}

INSTANTIATE_TEST_SUITE_P(Fault, Arranging, testing::Values("fallocate", "pwrite"));

TEST_F(Faults, ASaveRemovesWhatAKilledOneLeftAndNotOneInProgress) {
  const TemporaryFolder folder;
  const std::string abandoned = folder.write("run/checkpoint.draft-1", "half");
  SpilledJob job(folder, false);
  job.step();
  const Interception no_unnamed_files(
      [](SystemCall& call) { return call.name == "access" ? ENOENT : 0; });
  CheckpointWriter other(folder / "run/checkpoint");
  job.save();
  EXPECT_FALSE(fs::exists(abandoned));
  other.commit("the other");
  EXPECT_EQ(CheckpointReader(folder / "run/checkpoint").manifest(), "the other");
}

TEST_F(Faults, TrainingAndSavingWorkWhereDirectIoAndReservingAreRefused) {
  const TemporaryFolder folder;
  const Interception refuse([](SystemCall& call) {
    if (call.name == "fallocate") return EOPNOTSUPP;
    const bool transfers = call.name == "pread" || call.name == "pwrite";
    return transfers && (fcntl(call.descriptor, F_GETFL) & O_DIRECT) != 0 ? EINVAL : 0;
  });
  SpilledJob job(folder, true);
  job.step();
  job.save();
  EXPECT_EQ(expect_a_good_checkpoint(folder), 1);
}

}  // namespace
}  // namespace overspill::fault_test
