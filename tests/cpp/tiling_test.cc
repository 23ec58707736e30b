#include "placement/tiling.h"

#include <gtest/gtest.h>

#include <random>

#include "base/bytes.h"

namespace overspill::tiling_test {
namespace {

TEST(Tiling, ATileHasAQuarterOfTheRoomButAtLeastAMebibyteAndARow) {
  EXPECT_EQ(Tiler(Tier::kRam, 64 * kMiB, {}).rows_per_tile(kKiB), 16 * 1024);
  EXPECT_EQ(Tiler(Tier::kRam, kMiB, {}).rows_per_tile(kKiB), 1024);
  EXPECT_EQ(Tiler(Tier::kRam, kMiB, {}).rows_per_tile(3 * kMiB), 1);
}

TEST(Tiling, ALayerIsTiledExactlyWhenTheEngineCouldNotRunItWhole) {
  std::mt19937 random(1);
  const auto size = [&] { return 1 + random() % (std::size_t{64} << (random() % 18)); };
  for (int trial = 0; trial < 2000; ++trial) {
    const Tier tier = trial % 2 == 0 ? Tier::kRam : Tier::kGpu;
    const PartBytes layer{size(), size()};
    const Outline outline{{{layer, true}}, {{size(), size()}, {size(), size()}}};
    const std::size_t least = least_compute_bytes(least_workload(outline, tier, false));
    EXPECT_FALSE(Tiler(tier, least, outline.experts).is_oversized(layer));
    EXPECT_TRUE(Tiler(tier, least - 1, outline.experts).is_oversized(layer));
  }
}

TEST(Tiling, TilesShrinkOnlyTheLayersThatCanHaveThem) {
  const auto least = [](const Outline::Layer& layer) {
    return least_compute_bytes(least_workload({{layer}, {}}, Tier::kRam, true));
  };
  EXPECT_EQ(least({{8 * kMiB, 100}, true}), kMiB);
  EXPECT_EQ(least({{8 * kMiB, 2 * kMiB}, true}), 2 * kMiB);
  EXPECT_EQ(least({{8 * kMiB, 100}, false}), 8 * kMiB + kPageBytes);
  EXPECT_EQ(least({{100, 100}, true}), 2 * kPageBytes);
}

}  // namespace
}  // namespace overspill::tiling_test
