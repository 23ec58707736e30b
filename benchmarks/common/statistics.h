#pragma once

#include <algorithm>
#include <vector>

namespace overspill {

struct Spread {
  double least;
  double median;
  double most;
};

inline Spread spread_of(std::vector<double> values) {
  std::ranges::sort(values);
  return {values.front(), values[values.size() / 2], values.back()};
}

}  // namespace overspill
