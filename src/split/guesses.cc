#include "split/guesses.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace overspill {
namespace {

// A wrong move takes the time of several right ones' gain.
constexpr double kLeastSafeShare = 0.8;
constexpr double kRememberedLayers = 32;

}  // namespace

void Guesses::make(std::span<const float> scores, std::size_t count) {
  count = std::min(count, scores.size());
  experts_.resize(scores.size());
  std::iota(experts_.begin(), experts_.end(), 0);
  std::ranges::partial_sort(
      experts_, experts_.begin() + static_cast<std::ptrdiff_t>(count), {},
      [&](std::size_t expert) { return std::isnan(scores[expert]) ? 0 : -scores[expert]; });
  experts_.resize(count);
  shares_right_.resize(count, 0);
}

void Guesses::judge(std::span<const long long> choices) {
  for (std::size_t rank = 0; rank < experts_.size(); ++rank) {
    const bool is_right = std::ranges::count(choices, static_cast<long long>(experts_[rank])) > 0;
    shares_right_[rank] += ((is_right ? 1 : 0) - shares_right_[rank]) / kRememberedLayers;
  }
}

std::span<const std::size_t> Guesses::safe() const {
  const auto unsafe =
      std::ranges::find_if(shares_right_, [](double share) { return share < kLeastSafeShare; });
  return all().first(unsafe - shares_right_.begin());
}

}  // namespace overspill
