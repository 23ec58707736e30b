// Drives the store with random operations on late hardware, against plain vectors.

#include "store/store.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <future>
#include <numeric>

#include "base/bytes.h"
#include "fakes.h"
#include "overspill/error.h"
#include "system_calls.h"

namespace overspill::store_test {
namespace {

using Bytes = std::vector<std::byte>;

constexpr std::size_t kExtents = 12;
constexpr std::size_t kLargestBytes = 40000;

class RandomUse : public testing::TestWithParam<std::tuple<bool, unsigned>> {
 protected:
  RandomUse() {
    allocator_.set_limit(Tier::kGpu, 300 * kKiB);
    allocator_.set_limit(Tier::kRam, 400 * kKiB);
    staging_ = std::make_unique<StagingBuffers>(allocator_, 4 * kPageBytes, 3);
    mover_ = std::make_unique<Mover>(processors_, disk_, scratch_, *staging_);
    store_ = std::make_unique<Store>(processors_, allocator_, scratch_, *mover_);
    for (std::size_t i = 0; i < kExtents; ++i) {
      const Bytes& values =
          expected_.emplace_back(random_bytes(4 + 4 * (random_() % (kLargestBytes / 4))));
      const std::size_t skew = random_() % 5000;
      const std::string contents = std::string(skew, 'x').append(
          reinterpret_cast<const char*>(values.data()), values.size());
      const auto file =
          File::open(folder_.write(std::to_string(i), contents), Caching::kDirectIfPossible);
      store_->add("extent", values.size(), true, {{{file, skew, values.size() / 4}}});
    }
    rehome();
  }

  Bytes random_bytes(std::size_t count) {
    Bytes bytes(count);
    for (std::byte& each : bytes) each = static_cast<std::byte>(random_());
    return bytes;
  }

  std::vector<ExtentId> some_extents(std::size_t count) {
    std::vector<ExtentId> ids(kExtents);
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::shuffle(ids, random_);
    ids.resize(count);
    return ids;
  }

  // Asks for more than there is room for, at times.
  void rehome() {
    Store::Homes homes;
    for (ExtentId id = 0; id < kExtents; ++id) {
      const auto tier = static_cast<Tier>(random_() % 3);
      homes.emplace_back(id, tier == Tier::kGpu ? processors_.compute_tier() : tier);
    }
    store_->vacate(homes);
    const auto usage = allocator_.usage(processors_.compute_tier());
    if (usage.limit_bytes - usage.used_bytes < kWindowBytes) return rehome();
    store_->resize_window(kWindowBytes);
    store_->occupy(homes);
  }

  // Checks the leased bytes, and perhaps replaces them, in a kernel that runs late.
  void compute(bool write) {
    const auto ids = some_extents(1 + random_() % 3);
    const auto addresses = store_->acquire(ids, write, 0, some_extents(random_() % 6));
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const Bytes before = expected_[ids[i]];
      if (write) expected_[ids[i]] = random_bytes(before.size());
      const auto kernel = [data = addresses[i], before, after = expected_[ids[i]], write] {
        EXPECT_EQ(std::memcmp(data, before.data(), before.size()), 0);
        if (write) std::ranges::copy(after, data);
      };
      gpu_ != nullptr ? gpu_->launch(kernel) : kernel();
      store_->release(ids[i], write, 0);
    }
  }

  void check(ExtentId id) {
    Bytes actual(expected_[id].size());
    store_->read(id, 0, actual.size(), Place::of(Address{actual.data()}));
    EXPECT_EQ(actual, expected_[id]);
  }

  void overwrite(ExtentId id) {
    expected_[id] = random_bytes(expected_[id].size());
    store_->write(id, 0, expected_[id].size(), Place::of(Address{expected_[id].data()}));
  }

  static constexpr std::size_t kWindowBytes = 3 * padded(kLargestBytes);
  std::mt19937 random_{std::get<1>(GetParam())};
  TemporaryFolder folder_;
  LateGpu* gpu_ = std::get<0>(GetParam()) ? new LateGpu(random_() % 2 == 0) : nullptr;
  Processors processors_{std::unique_ptr<Gpu>(gpu_), select_cpu_kernels(), 2};
  Allocator allocator_{processors_};
  Scratch scratch_{{folder_ / "scratch"}, Caching::kDirectIfPossible};
  std::atomic<bool> disk_fails_ = false;
  DiskQueue disk_{std::make_unique<LateDisk>([this](IoOperation&) {
    return disk_fails_ ? std::optional<std::int64_t>(-EIO) : std::nullopt;
  })};
  std::unique_ptr<StagingBuffers> staging_;
  std::unique_ptr<Mover> mover_;
  std::unique_ptr<Store> store_;
  std::vector<Bytes> expected_;
};

TEST_P(RandomUse, NeverLosesAWriteOrShowsAStaleValue) {
  for (int i = 0; i < 300 && !HasFailure(); ++i) {
    const auto choice = random_() % 40;
    if (choice == 0) {
      rehome();
    } else if (choice < 4) {
      check(random_() % kExtents);
    } else if (choice < 7) {
      overwrite(random_() % kExtents);
    } else if (choice < 10) {
      store_->mark_spent(random_() % kExtents);
    } else {
      compute(choice % 2 == 0);
    }
  }
  for (ExtentId id = 0; id < kExtents; ++id) check(id);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomUse,
                         testing::Combine(testing::Bool(), testing::Range(0U, 6U)));

class GrowingScratch : public RandomUse {};

TEST_P(GrowingScratch, HoldsUpNeitherTheStoreNorTransfers) {
  std::vector<std::future<void>> others;
  const Interception slow([&](SystemCall& call) {
    if (call.name != "fallocate") return 0;
    const auto& other = others.emplace_back(std::async(std::launch::async, [this] {
      EXPECT_FALSE(store_->leased(1));
      EXPECT_EQ(scratch_.requests(false, nullptr, kPageBytes, 0).size(), 1);
    }));
    EXPECT_EQ(other.wait_for(std::chrono::seconds(30)), std::future_status::ready);
    return 0;
  });
  // Each of these is the first to need space for its extent.
  const auto fresh = [this] { return store_->add("fresh", kLargestBytes, true); };
  Bytes values = random_bytes(kLargestBytes);
  const Place from = Place::of(Address{values.data()});
  store_->reserve_space(fresh());
  store_->write(fresh(), 0, kLargestBytes, from);
  const std::vector<ExtentId> leased{fresh()};
  store_->acquire(leased, true, 0, {});
  store_->release(leased.front(), true, 0);
  store_->drain();
  store_->resize_window(0);
  const ExtentId moved = fresh();
  store_->occupy({{moved, Tier::kRam}});
  store_->write(moved, 0, kLargestBytes, from);
  store_->vacate({{moved, Tier::kDisk}});
  EXPECT_EQ(others.size(), 4);
}

INSTANTIATE_TEST_SUITE_P(WithGpu, GrowingScratch,
                         testing::Combine(testing::Bool(), testing::Values(0U)));

class FailedLoad : public RandomUse {
 protected:
  FailedLoad() {
    store_->vacate({{0, Tier::kDisk}});
    store_->resize_window(kWindowBytes);
    disk_fails_ = true;
  }

  void expect_the_next_demand_to_succeed() {
    disk_fails_ = false;
    const std::byte* data = store_->acquire(ids_, false, 0, {}).front();
    EXPECT_EQ(Bytes(data, data + expected_[0].size()), expected_[0]);
    store_->release(0, false, 0);
  }

  std::vector<ExtentId> ids_{0};
};

TEST_P(FailedLoad, OfAPrefetchIsTriedAgainInSilence) {
  store_->prefetch(ids_);
  store_->drain();
  expect_the_next_demand_to_succeed();
}

TEST_P(FailedLoad, OfADemandIsThrownAndLosesNothing) {
  EXPECT_THROW(store_->acquire(ids_, false, 0, {}), StorageError);
  expect_the_next_demand_to_succeed();
}

INSTANTIATE_TEST_SUITE_P(WithGpu, FailedLoad,
                         testing::Combine(testing::Bool(), testing::Values(0U)));

}  // namespace
}  // namespace overspill::store_test
