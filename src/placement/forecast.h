#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <unordered_map>
#include <vector>

namespace overspill {

// Predicts which extents compute will use next: whatever followed the last time it was here.
// A wrong forecast costs only time. Not thread-safe.
class Forecast {
 public:
  // Starts afresh, expecting a forward pass over `order` and then a backward pass.
  void seed(const std::vector<std::size_t>& order);

  void observe(std::size_t extent, bool backward);
  // An optimizer step. Forecasts stop short of one, since it outdates whatever was fetched.
  void observe_step();

  // Up to `count` uses, soonest first. An extent can appear more than once.
  [[nodiscard]] std::vector<std::size_t> next(std::size_t count) const;

 private:
  using Event = std::uint64_t;
  void record(Event event);
  void append(Event event);
  void forget_oldest();

  // Positions count from the start of time; `history_` holds those from `first_` on.
  std::deque<Event> history_;
  std::deque<std::uint64_t> step_positions_;  // Of the latest steps.
  std::uint64_t first_ = 0;
  std::uint64_t expected_ = 0;  // The position of the event that is expected to recur next.
  std::unordered_map<Event, std::uint64_t> last_seen_;
};

}  // namespace overspill
