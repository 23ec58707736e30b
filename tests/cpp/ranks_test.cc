// What an engine does differently as one rank of several.

#include <gtest/gtest.h>

#include <algorithm>

#include "base/bytes.h"
#include "base/system.h"
#include "engine/model.h"
#include "fakes.h"
#include "overspill/error.h"

namespace overspill::ranks_test {
namespace {

class Rank : public testing::Test {
 protected:
  ~Rank() override { set_ranks_on_machine(1); }

  Report report_with(std::optional<std::size_t> ram_bytes, std::size_t reserved_bytes) {
    const Pool pool({{.ram_bytes = ram_bytes, .disk_folders = {folder_ / "scratch"}}},
                    hardware_with(nullptr, std::make_unique<LateDisk>()));
    const std::vector<ParameterSpec> specs(16, {"w", 64 * kKiB});
    Model model(pool, specs, {.reserved_bytes = reserved_bytes});
    std::vector<float> values(64 * kKiB);
    for (ParameterId id = 0; id < specs.size(); ++id) {
      model.weights().write(id, {values.data()}, 0);
    }
    return model.report();
  }

  TemporaryFolder folder_;
};

TEST_F(Rank, TakesItsShareOfTheCoresAndAtLeastOne) {
  const std::size_t all = Hardware::detect({}).threads;
  set_ranks_on_machine(2);
  EXPECT_EQ(Hardware::detect({}).threads, std::max<std::size_t>(all / 2, 1));
  set_ranks_on_machine(all + 1);
  EXPECT_EQ(Hardware::detect({}).threads, 1);
}

TEST_F(Rank, SharesAnAutomaticBudgetButNotAGivenOne) {
  const std::size_t all = report_with({}, 0).budget_bytes.at("ram");
  set_ranks_on_machine(16);
  // Other processes change what is free in between.
  const std::size_t share = report_with({}, 0).budget_bytes.at("ram");
  EXPECT_GT(share, all / 32);
  EXPECT_LT(share, all / 8);
  EXPECT_EQ(report_with(all / 4, 0).budget_bytes.at("ram"), all / 4);
}

TEST_F(Rank, LeavesRoomInItsBudgetForWhatIsGathered) {
  const Report with = report_with(6 * kMiB, 3 * kMiB);
  const Report without = report_with(3 * kMiB, 0);
  EXPECT_EQ(with.placement_bytes, without.placement_bytes);
  EXPECT_GT(with.placement_bytes.at("weights").at("disk"), 0);
  EXPECT_EQ(with.budget_bytes.at("ram"), 6 * kMiB);
  EXPECT_EQ(with.peak_bytes.at("ram"), without.peak_bytes.at("ram") + 3 * kMiB);
  EXPECT_THAT([&] { report_with(3 * kMiB, 3 * kMiB); }, throws<BudgetError>("ram=\"3.75MiB\""));
}

}  // namespace
}  // namespace overspill::ranks_test
