#include "placement/gpu_share.h"

#include <gtest/gtest.h>

#include "base/bytes.h"

namespace overspill::gpu_share_test {
namespace {

constexpr std::size_t kCard = 24 * kGiB;

Pass tokens(double rows, double length, bool with_gradients = true) {
  return {rows * length, rows * length * length, with_gradients};
}

// A share that has seen 4 x 1024 tokens take 4 GiB.
GpuShare trained() {
  GpuShare share;
  share.observe(kCard, 0);
  share.begin_pass(tokens(4, 1024), false);
  share.observe(kCard - 4 * kGiB, kCard / 4);
  share.conclude();
  return share;
}

TEST(GpuShare, TheFirstPassGetsMostOfTheCard) {
  GpuShare share;
  share.observe(kCard, kCard / 2);
  EXPECT_FALSE(share.budget());
  EXPECT_TRUE(share.begin_pass(tokens(4, 1024), false));
  EXPECT_EQ(share.budget(), kCard / 4);
}

TEST(GpuShare, TheFirstBackwardPassGetsRoomBeforeItRuns) {
  GpuShare share;
  share.observe(kCard, 0);
  share.begin_pass(tokens(1, 65536), false);
  share.observe(kCard - 7 * kGiB, kCard / 4);
  EXPECT_EQ(share.budget(), kCard - 21 * kGiB);
  share.conclude();
  EXPECT_GT(share.budget(), kCard / 2);
}

TEST(GpuShare, AnotherModelsFirstPassIsMeasuredAfresh) {
  GpuShare share = trained();
  share.meet_model(true);
  EXPECT_TRUE(share.begin_pass(tokens(4, 1024), false));
  EXPECT_EQ(share.budget(), kCard / 4);
}

TEST(GpuShare, AModelThatFitsInHalfStays) {
  GpuShare share;
  share.observe(kCard, kCard / 3);
  share.begin_pass(tokens(4, 1024), true);
  EXPECT_EQ(share.budget(), kCard / 2);
}

TEST(GpuShare, ItThenTakesWhatThePassLeft) {
  GpuShare share = trained();
  EXPECT_EQ(share.budget(), 19 * kGiB + 512 * kMiB);
  EXPECT_FALSE(share.begin_pass(tokens(2, 1024), false));
  // Freeing the cache does not make it forget.
  share.observe(kCard, 19 * kGiB);
  EXPECT_EQ(share.budget(), 19 * kGiB + 512 * kMiB);
}

TEST(GpuShare, ALongerBatchGetsRoomBeforeItRunsAndReturnsWhatItDidNotNeed) {
  GpuShare share = trained();
  EXPECT_TRUE(share.begin_pass(tokens(2, 2048), false));
  EXPECT_LE(share.budget(), kCard - 8 * kGiB) << "attention may be quadratic";
  share.observe(kCard - 5 * kGiB, 12 * kGiB);
  share.conclude();
  EXPECT_GT(share.budget(), 18 * kGiB);
  EXPECT_LT(share.budget(), 19 * kGiB);
}

TEST(GpuShare, AGrowingInputMovesStateOnlyNowAndThen) {
  GpuShare share = trained();
  int changes = 0;
  for (int length = 1025; length < 1300; ++length) {
    const auto before = share.budget();
    EXPECT_FALSE(share.begin_pass(tokens(4, length, false), false));
    changes += share.budget() != before ? 1 : 0;
  }
  EXPECT_EQ(changes, 3);
}

TEST(GpuShare, ItGivesWayToAPassThatOutgrowsItsPrediction) {
  GpuShare share = trained();
  share.begin_pass(tokens(4, 1024), false);
  share.observe(19 * kGiB + 64 * kMiB, 19 * kGiB);
  EXPECT_LT(share.budget(), 17 * kGiB);
}

TEST(GpuShare, AfterRunningOutItKeepsAlmostNothingForOnePass) {
  GpuShare share = trained();
  share.observe(kGiB, kGiB);
  share.note_out_of_memory();
  EXPECT_TRUE(share.begin_pass(tokens(4, 1024), false));
  EXPECT_EQ(share.budget(), kCard / 16);
  share.observe(kCard - 4 * kGiB, kCard / 16);
  share.conclude();
  EXPECT_GT(share.budget(), 19 * kGiB);
}

}  // namespace
}  // namespace overspill::gpu_share_test
