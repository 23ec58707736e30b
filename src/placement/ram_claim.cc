#include "placement/ram_claim.h"

#include <algorithm>

namespace overspill {

void RamClaim::expect(std::size_t callers_bytes, std::size_t room_bytes) {
  expected_bytes_ = callers_bytes;
  ceiling_ = ram_left_by(callers_bytes, room_bytes);
  note_arrangement(std::min(budget_bytes_, ceiling_), room_bytes);
}

void RamClaim::note_arrangement(std::size_t budget_bytes, std::size_t room_bytes) {
  budget_bytes_ = budget_bytes;
  room_bytes_ = room_bytes;
  const std::size_t spare = saturating_sub(room_bytes, budget_bytes + expected_bytes_);
  alarm_bytes_ = std::max(spare, ram_margin(expected_bytes_)) / 2;
}

void RamClaim::give_way(std::size_t free_bytes, std::size_t held_bytes) {
  const std::size_t room = free_bytes + held_bytes;
  const double left = static_cast<double>(room) / static_cast<double>(room_bytes_ + 1);
  const auto in_step = static_cast<std::size_t>(static_cast<double>(budget_bytes_) * left);
  const std::size_t budget = std::min(in_step, ram_left_by(0, room));
  if (budget < held_bytes) ceiling_ = std::min(ceiling_, budget);
  alarm_bytes_ = free_bytes / 2;
}

}  // namespace overspill
