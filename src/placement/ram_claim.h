#pragma once

#include <cstddef>
#include <cstdint>

#include "base/bytes.h"

namespace overspill {

// What a process needs free beyond its tensors: for the library code that it runs, which must stay
// in the page cache, for the libraries' own buffers, and for holes in the heap between two trims.
constexpr std::size_t ram_margin(std::size_t callers_bytes) {
  return 96 * kMiB + callers_bytes / 8;
}

// What is left of `room_bytes` for a budget, if the caller is going to take `callers_bytes`.
constexpr std::size_t ram_left_by(std::size_t callers_bytes, std::size_t room_bytes) {
  return saturating_sub(room_bytes, callers_bytes + ram_margin(callers_bytes));
}

// Keeps an automatic RAM budget out of the caller's way. Running out of RAM kills the process, so
// the budget gives way when half of what it meant to leave free is gone.
//
// The room is the free memory plus the pool's own. Not thread-safe.
class RamClaim {
 public:
  // The caller will take this much more in a pass. It replaces all that was learned before.
  void expect(std::size_t callers_bytes, std::size_t room_bytes);
  void note_arrangement(std::size_t budget_bytes, std::size_t room_bytes);

  [[nodiscard]] bool is_short(std::size_t free_bytes) const { return free_bytes < alarm_bytes_; }
  // Shrinks the budget in step with the room, unless the pool holds less than that anyway.
  void give_way(std::size_t free_bytes, std::size_t held_bytes);

  [[nodiscard]] std::size_t ceiling() const { return ceiling_; }
  // Whether what is free still has room for all that the caller said it would take.
  [[nodiscard]] bool has_room_for_a_pass(std::size_t free_bytes) const {
    return ram_left_by(expected_bytes_, free_bytes) > 0;
  }

 private:
  std::size_t budget_bytes_ = 0;
  std::size_t room_bytes_ = 0;  // When that budget was settled.
  std::size_t ceiling_ = SIZE_MAX;
  std::size_t expected_bytes_ = 0;
  std::size_t alarm_bytes_ = 0;
};

}  // namespace overspill
