#pragma once

#include <algorithm>
#include <iterator>
#include <map>

namespace overspill::cost {

// Something that does one thing at a time, such as a drive. Work is cut finely, so what is booked
// later fills the gaps in what was booked earlier.
class Resource {
 public:
  // Books `seconds` from `earliest` on, and returns when they end.
  double take(double earliest, double seconds) {
    if (seconds <= 0) return earliest;
    double start = earliest;
    double now = earliest;
    auto next = busy_.upper_bound(earliest);
    if (next != busy_.begin() && std::prev(next)->second >= earliest) --next;
    for (; next != busy_.end() && next->first < now + seconds; next = busy_.erase(next)) {
      seconds -= std::max(0.0, next->first - now);
      start = std::min(start, next->first);
      now = std::max(now, next->second);
    }
    return busy_[start] = now + seconds;
  }

 private:
  std::map<double, double> busy_;  // Ends, by start.
};

}  // namespace overspill::cost
