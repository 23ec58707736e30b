// Budgets on machines that the tests make up.

#include "engine/budgeter.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>

#include "base/bytes.h"
#include "device/gpu_peak.h"
#include "fakes.h"
#include "overspill/error.h"

namespace overspill::budgeter_test {
namespace {

constexpr std::size_t kRamBytes = 640 * kMiB;

// Its RAM holds the caller's memory and the budgeter's, on both tiers if the GPU shares it.
struct Machine {
  explicit Machine(std::unique_ptr<Gpu> gpu = nullptr, Budgets budgets = {})
      : options{.budgets = std::move(budgets)},
        processors(std::move(gpu), select_cpu_kernels(), 1, [this] { return measure(); }) {
    workload.compute_tier = processors.compute_tier();
  }

  HostMemory measure() {
    const bool shares = processors.gpu() != nullptr && processors.gpu()->shares_ram();
    const std::size_t used = callers_bytes + allocator.usage(Tier::kRam).used_bytes +
                             (shares ? allocator.usage(Tier::kGpu).used_bytes : 0);
    return {kRamBytes, saturating_sub(kRamBytes, used)};
  }

  [[nodiscard]] std::size_t budget(Tier tier) const { return budgeter.budget(tier, workload); }

  // Holds as much of the RAM budget as it may, up to `bytes`.
  void arrange(std::size_t bytes = SIZE_MAX) {
    held = {};
    allocator.set_limit(Tier::kRam, round_down(budget(Tier::kRam), kPageBytes));
    budgeter.note_attempt();
    bytes = std::min(bytes, allocator.usage(Tier::kRam).limit_bytes);
    held = allocator.allocate(Tier::kRam, bytes, false, "weights");
    budgeter.note_arrangement(workload, false);
  }

  bool must_move_after_taking(std::size_t bytes) {
    callers_bytes = bytes;
    std::ignore = budgeter.offloads_activations(
        Offloading::kWhenShort);  // It looks, as the watch soon would.
    budgeter.measure();
    return budgeter.is_outdated(false);
  }

  std::atomic<std::size_t> callers_bytes = 0;
  PoolOptions options;
  Workload workload;
  Processors processors;
  Allocator allocator{processors};
  Budgeter budgeter{processors, allocator, options};
  Allocation held;
};

std::unique_ptr<Gpu> gpu_that_shares_ram() {
  auto gpu = std::make_unique<LateGpu>(true, kRamBytes);
  gpu->share_ram();
  return gpu;
}

TEST(AutomaticRam, LeavesTheProcessAMarginWhereAShareWouldNot) {
  Machine machine;
  machine.callers_bytes = kRamBytes - 128 * kMiB;
  EXPECT_EQ(machine.budget(Tier::kRam), 32 * kMiB);
}

TEST(AutomaticRam, GivesWayToACallerThatGrowsUntilItHasAlmostAll) {
  Machine machine;
  machine.arrange();
  EXPECT_FALSE(machine.must_move_after_taking(64 * kMiB));
  int moves = 0;
  for (std::size_t taken = 64 * kMiB; taken < kRamBytes - 64 * kMiB; taken += 16 * kMiB) {
    if (machine.must_move_after_taking(taken)) {
      machine.arrange();
      ++moves;
    }
    ASSERT_GE(machine.measure().available_bytes, 32 * kMiB) << taken;
  }
  EXPECT_LT(moves, 12);
}

TEST(AutomaticRam, StaysAsItWasIfGivingWayWouldHaveFreedNothing) {
  Machine machine;
  machine.arrange(kMiB);
  const std::size_t before = machine.budget(Tier::kRam);
  EXPECT_FALSE(machine.must_move_after_taking(kRamBytes - 16 * kMiB - ram_margin(0)));
  EXPECT_FALSE(machine.must_move_after_taking(0));
  EXPECT_EQ(machine.budget(Tier::kRam), before);
}

TEST(AutomaticRam, MakesRoomForWhatIsExpectedAndAGivenBudgetNeverMoves) {
  Machine machine;
  machine.arrange();
  machine.budgeter.expect_in_ram(400 * kMiB);
  EXPECT_TRUE(machine.budgeter.is_outdated(false));
  machine.arrange();
  EXPECT_EQ(machine.measure().available_bytes, 400 * kMiB + ram_margin(400 * kMiB));
  EXPECT_FALSE(machine.must_move_after_taking(400 * kMiB));
  EXPECT_TRUE(machine.budgeter.offloads_activations(Offloading::kWhenShort));

  Machine given(nullptr, {.ram_bytes = 128 * kMiB});
  given.arrange();
  given.budgeter.expect_in_ram(kRamBytes);
  EXPECT_FALSE(given.must_move_after_taking(500 * kMiB));
  EXPECT_EQ(given.budget(Tier::kRam), 128 * kMiB);
}

TEST(RamWatch, LooksAgainByItself) {
  std::atomic<int> looks = 0;
  std::promise<void> stored;
  const RamWatch watch([&] {
    // The third look follows the storing of the second.
    if (++looks == 3) stored.set_value();
    return HostMemory{kMiB, looks == 1 ? kMiB : kKiB};
  });
  stored.get_future().wait();
  EXPECT_EQ(watch.free_bytes(), kKiB);
}

TEST(SharedMemory, IsCountedOnce) {
  for (const Budgets& given :
       {Budgets{}, Budgets{.gpu_bytes = 400 * kMiB}, Budgets{.ram_bytes = 400 * kMiB}}) {
    const Machine apart(std::make_unique<LateGpu>(true, kRamBytes), given);
    EXPECT_GT(apart.budget(Tier::kGpu) + apart.budget(Tier::kRam), kRamBytes);
    const Machine shared(gpu_that_shares_ram(), given);
    const std::size_t both = shared.budget(Tier::kGpu) + shared.budget(Tier::kRam);
    EXPECT_LT(both, kRamBytes);
    EXPECT_GT(both, kRamBytes / 2);
  }
}

TEST(SharedMemory, TheGpuLosesWhatTheHostTakesButNotWhatThePoolHolds) {
  Machine machine(gpu_that_shares_ram());
  const std::size_t room = machine.budgeter.gpu_room();
  machine.allocator.set_limit(Tier::kGpu, room);
  const Allocation weights = machine.allocator.allocate(Tier::kGpu, 8 * kMiB, false, "weights");
  machine.arrange();
  EXPECT_EQ(machine.budgeter.gpu_room(), room);
  machine.callers_bytes = 100 * kMiB;
  EXPECT_EQ(machine.budgeter.gpu_room(), room - 100 * kMiB);
}

TEST(Pinning, StopsShortOfACapSoThatTheDriverKeepsSome) {
  for (const std::size_t cap : {kMiB / 2, 8 * kMiB, 9 * kMiB + kPageBytes}) {
    auto owned = std::make_unique<LateGpu>();
    LateGpu& gpu = *owned;
    gpu.cap_pinning(cap);
    Machine machine(std::move(owned));
    machine.allocator.set_limit(Tier::kRam, 32 * kMiB);
    std::vector<Allocation> all;
    for (int round = 0; round < 2; ++round) {
      all.clear();
      // Ever smaller ones would fill the cap to the last page.
      for (std::size_t bytes = 4 * kMiB; bytes >= kPageBytes; bytes /= 2) {
        for (int i = 0; i < 3; ++i) {
          all.push_back(machine.allocator.allocate(Tier::kRam, bytes, true, "weights"));
        }
      }
      EXPECT_TRUE(machine.allocator.pinning_refused());
      EXPECT_EQ(all.front().pinned(), cap > kMiB);
      EXPECT_GE(gpu.pinnable_bytes(), std::min(cap, kMiB));
    }
  }
}

TEST(GpuPeak, LeavesOutOtherProcessesIfTheDriverNamesThem) {
  std::size_t own = 100;
  GpuPeak peak([&] { return std::optional(own); });
  peak.observe(150);
  own = 300;
  peak.observe(350);
  own = 10;
  EXPECT_EQ(peak.bytes(900), 300);

  GpuPeak unnamed([] { return std::nullopt; });
  unnamed.observe(350);
  EXPECT_EQ(unnamed.bytes(60), 350);
}

}  // namespace
}  // namespace overspill::budgeter_test
