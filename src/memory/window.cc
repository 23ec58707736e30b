#include "memory/window.h"

#include "base/bytes.h"

namespace overspill {

std::vector<Window::Owner> Window::owners() const {
  std::vector<Owner> owners;
  owners.reserve(slots_.size());
  for (const auto& [offset, slot] : slots_) owners.push_back(slot.owner);
  return owners;
}

std::optional<Window::Room> Window::find_room(std::size_t bytes, const EvictionCost& cost) const {
  bytes = padded(bytes);
  std::optional<Room> best;
  std::uint64_t best_cost = 0;
  // Candidates start at the beginning of the window and at the end of each slot.
  std::size_t start = 0;
  for (auto first = slots_.begin(); start + bytes <= allocation_.bytes(); ++first) {
    Room room{allocation_.data() + start, {}};
    std::optional<std::uint64_t> total = 0;
    for (auto slot = first; total && slot != slots_.end() && slot->first < start + bytes; ++slot) {
      const auto price = cost(slot->second.owner);
      total = price ? std::optional(*total + *price) : std::nullopt;
      room.victims.push_back(slot->second.owner);
    }
    if (total && (!best || *total < best_cost)) {
      best = std::move(room);
      best_cost = *total;
    }
    if (first == slots_.end() || (best && best_cost == 0)) break;
    start = first->first + first->second.bytes;
  }
  return best;
}

void Window::take(std::byte* data, std::size_t bytes, Owner owner) {
  slots_.emplace(data - allocation_.data(), Slot{padded(bytes), owner});
}

void Window::release(std::byte* data) {
  slots_.erase(round_down(data - allocation_.data(), kPageBytes));
}

}  // namespace overspill
