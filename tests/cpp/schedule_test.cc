#include <gmock/gmock.h>

#include "placement/forecast.h"

namespace overspill::schedule_test {
namespace {

using testing::ElementsAre;

void pass(Forecast& forecast, const std::vector<std::size_t>& extents, bool backward) {
  for (const std::size_t extent : extents) forecast.observe(extent, backward);
}

TEST(Forecast, ExpectsTheSeedForwardThenBackward) {
  Forecast forecast;
  forecast.seed({1, 2, 3});
  forecast.observe(1, false);
  EXPECT_THAT(forecast.next(4), ElementsAre(2, 3, 3, 2));
}

TEST(Forecast, LearnsAnotherOrderInOnePass) {
  Forecast forecast;
  forecast.seed({1, 2, 3});
  pass(forecast, {3, 1, 7, 2, 3, 1}, false);
  EXPECT_THAT(forecast.next(4), ElementsAre(7, 2, 3, 1));
}

TEST(Forecast, TellsMicroBatchesApartAndStopsAtTheStep) {
  Forecast forecast;
  forecast.seed({1, 2});
  const auto micro_batch = [&] {
    pass(forecast, {1, 2}, false);
    pass(forecast, {2, 1}, true);
  };
  for (int i = 0; i < 3; ++i) micro_batch();
  forecast.observe_step();
  micro_batch();
  micro_batch();
  EXPECT_THAT(forecast.next(9), ElementsAre(1, 2, 2, 1));
  micro_batch();
  EXPECT_THAT(forecast.next(9), ElementsAre());
}

TEST(Forecast, RecoversFromASkippedLayer) {
  Forecast forecast;
  forecast.seed({1, 2, 3, 4, 5});
  pass(forecast, {1, 3}, false);
  EXPECT_THAT(forecast.next(2), ElementsAre(4, 5));
}

TEST(Forecast, KeepsWorkingOnceItsHistoryIsFull) {
  Forecast forecast;
  forecast.seed({1, 2, 3});
  for (int i = 0; i < 100000; ++i) pass(forecast, {1, 2, 3}, false);
  EXPECT_THAT(forecast.next(3), ElementsAre(1, 2, 3));
}

}  // namespace
}  // namespace overspill::schedule_test
