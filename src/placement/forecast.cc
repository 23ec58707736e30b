#include "placement/forecast.h"

#include <algorithm>

namespace overspill {
namespace {

constexpr std::uint64_t kStep = UINT64_MAX;
constexpr std::size_t kLongestHistory = std::size_t{1} << 18;
constexpr std::size_t kStepsRemembered = 16;

std::uint64_t event_of(std::size_t extent, bool backward) {
  return extent * 2 + (backward ? 1 : 0);
}

}  // namespace

void Forecast::seed(const std::vector<std::size_t>& order) {
  *this = Forecast();
  append(kStep);
  for (const std::size_t extent : order) append(event_of(extent, false));
  for (std::size_t i = order.size(); i-- > 0;) append(event_of(order[i], true));
  append(kStep);
  expected_ = 1;
}

void Forecast::observe(std::size_t extent, bool backward) { record(event_of(extent, backward)); }

void Forecast::observe_step() {
  step_positions_.push_back(first_ + history_.size());
  record(kStep);
  if (step_positions_.size() <= kStepsRemembered) return;
  step_positions_.pop_front();
  while (first_ < step_positions_.front()) forget_oldest();
}

void Forecast::record(Event event) {
  // Following one earlier pass for as long as it matches tells apart the repeats within a step.
  if (expected_ - first_ < history_.size() && history_[expected_ - first_] == event) {
    ++expected_;
  } else if (const auto seen = last_seen_.find(event);
             seen != last_seen_.end() && seen->second >= first_) {
    expected_ = seen->second + 1;
  }
  append(event);
}

void Forecast::append(Event event) {
  last_seen_[event] = first_ + history_.size();
  history_.push_back(event);
  if (history_.size() > kLongestHistory) forget_oldest();
}

void Forecast::forget_oldest() {
  history_.pop_front();
  expected_ = std::max(expected_, ++first_);
}

std::vector<std::size_t> Forecast::next(std::size_t count) const {
  std::vector<std::size_t> extents;
  for (std::size_t i = expected_ - first_;
       i < history_.size() && history_[i] != kStep && extents.size() < count; ++i) {
    extents.push_back(history_[i] / 2);
  }
  return extents;
}

}  // namespace overspill
