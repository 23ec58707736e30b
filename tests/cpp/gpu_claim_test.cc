#include "placement/gpu_claim.h"

#include <gtest/gtest.h>

#include "base/bytes.h"

namespace overspill::gpu_claim_test {
namespace {

constexpr std::size_t kCard = 24 * kGiB;

Pass tokens(double rows, double length, bool with_gradients = true) {
  return {rows * length, rows * length * length, with_gradients};
}

// A claim that has seen 4 x 1024 tokens take 4 GiB.
GpuClaim trained() {
  GpuClaim claim;
  claim.observe(kCard, 0);
  claim.begin_pass(tokens(4, 1024), false);
  claim.observe(kCard - 4 * kGiB, kCard / 4);
  claim.conclude();
  return claim;
}

TEST(GpuClaim, TheFirstPassGetsMostOfTheCard) {
  GpuClaim claim;
  claim.observe(kCard, kCard / 2);
  EXPECT_FALSE(claim.budget());
  EXPECT_TRUE(claim.begin_pass(tokens(4, 1024), false));
  EXPECT_EQ(claim.budget(), kCard / 4);
}

TEST(GpuClaim, TheFirstBackwardPassGetsRoomBeforeItRuns) {
  GpuClaim claim;
  claim.observe(kCard, 0);
  claim.begin_pass(tokens(1, 65536), false);
  claim.observe(kCard - 7 * kGiB, kCard / 4);
  EXPECT_EQ(claim.budget(), kCard - 21 * kGiB);
  claim.conclude();
  EXPECT_GT(claim.budget(), kCard / 2);
}

TEST(GpuClaim, AnotherModelsFirstPassIsMeasuredAfresh) {
  GpuClaim claim = trained();
  claim.meet_model(true);
  EXPECT_TRUE(claim.begin_pass(tokens(4, 1024), false));
  EXPECT_EQ(claim.budget(), kCard / 4);
}

TEST(GpuClaim, AModelThatFitsInHalfStays) {
  GpuClaim claim;
  claim.observe(kCard, kCard / 3);
  claim.begin_pass(tokens(4, 1024), true);
  EXPECT_EQ(claim.budget(), kCard / 2);
}

TEST(GpuClaim, ItThenTakesWhatThePassLeft) {
  GpuClaim claim = trained();
  EXPECT_EQ(claim.budget(), 19 * kGiB + 512 * kMiB);
  EXPECT_FALSE(claim.begin_pass(tokens(2, 1024), false));
  // Freeing the cache does not make it forget.
  claim.observe(kCard, 19 * kGiB);
  EXPECT_EQ(claim.budget(), 19 * kGiB + 512 * kMiB);
}

TEST(GpuClaim, ALongerBatchGetsRoomBeforeItRunsAndReturnsWhatItDidNotNeed) {
  GpuClaim claim = trained();
  EXPECT_TRUE(claim.begin_pass(tokens(2, 2048), false));
  EXPECT_LE(claim.budget(), kCard - 8 * kGiB) << "attention may be quadratic";
  claim.observe(kCard - 5 * kGiB, 12 * kGiB);
  claim.conclude();
  EXPECT_GT(claim.budget(), 18 * kGiB);
  EXPECT_LT(claim.budget(), 19 * kGiB);
}

TEST(GpuClaim, AGrowingInputMovesStateOnlyNowAndThen) {
  GpuClaim claim = trained();
  int changes = 0;
  for (int length = 1025; length < 1300; ++length) {
    const auto before = claim.budget();
    EXPECT_FALSE(claim.begin_pass(tokens(4, length, false), false));
    changes += claim.budget() != before ? 1 : 0;
  }
  EXPECT_EQ(changes, 3);
}

TEST(GpuClaim, ItGivesWayToAPassThatOutgrowsItsPrediction) {
  GpuClaim claim = trained();
  claim.begin_pass(tokens(4, 1024), false);
  claim.observe(19 * kGiB + 64 * kMiB, 19 * kGiB);
  EXPECT_LT(claim.budget(), 17 * kGiB);
}

TEST(GpuClaim, AfterRunningOutItKeepsAlmostNothingForOnePass) {
  GpuClaim claim = trained();
  claim.observe(kGiB, kGiB);
  claim.note_out_of_memory();
  EXPECT_TRUE(claim.begin_pass(tokens(4, 1024), false));
  EXPECT_EQ(claim.budget(), kCard / 16);
  claim.observe(kCard - 4 * kGiB, kCard / 16);
  claim.conclude();
  EXPECT_GT(claim.budget(), 19 * kGiB);
}

}  // namespace
}  // namespace overspill::gpu_claim_test
