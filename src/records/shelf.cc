#include "records/shelf.h"

#include <algorithm>
#include <limits>

namespace overspill {

Shelf::Shelf(Allocation allocation, std::size_t slot_bytes, std::span<const double> heat)
    : allocation_(std::make_shared<Allocation>(std::move(allocation))),
      slot_bytes_(slot_bytes),
      heat_(heat),
      slots_(std::min(allocation_->bytes() / slot_bytes, heat.size())),
      slot_of_(heat.size()) {
  clear();
}

double Shelf::heat_in(Slot slot) const {
  const Key key = key_in(slot);
  return key == kNone ? -std::numeric_limits<double>::infinity() : heat_[key];
}

std::optional<Shelf::Slot> Shelf::coldest() {
  while (!by_heat_.empty()) {
    const auto [heat, slot] = *by_heat_.begin();
    if (slots_[slot].pins == 0 && heat == heat_in(slot)) return slot;
    unlist(slot);
    list(slot);
  }
  return std::nullopt;
}

std::optional<Shelf::Slot> Shelf::vacate() {
  const auto slot = coldest();
  if (!slot) return slot;
  pin(*slot);
  assign(*slot, kNone);
  return slot;
}

void Shelf::assign(Slot slot, Key key) {
  unlist(slot);
  if (key_in(slot) != kNone) slot_of_[key_in(slot)] = kNone;
  slots_[slot].key = key;
  if (key != kNone) slot_of_[key] = slot;
  list(slot);
}

void Shelf::unpin(Slot slot) {
  --slots_[slot].pins;
  list(slot);
}

void Shelf::clear() {
  std::ranges::fill(slots_, Entry{});
  std::ranges::fill(slot_of_, kNone);
  by_heat_.clear();
  for (Slot slot = 0; slot < slots_.size(); ++slot) list(slot);
}

void Shelf::list(Slot slot) {
  Entry& entry = slots_[slot];
  if (entry.pins > 0 || entry.listed_heat) return;
  entry.listed_heat = heat_in(slot);
  by_heat_.emplace(heat_in(slot), slot);
}

void Shelf::unlist(Slot slot) {
  if (const auto heat = std::exchange(slots_[slot].listed_heat, std::nullopt)) {
    by_heat_.erase({*heat, slot});
  }
}

}  // namespace overspill
