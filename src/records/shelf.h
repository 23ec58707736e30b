#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "memory/allocator.h"

namespace overspill {

// Equal slots in one allocation, which record each holds, and which is the best to reuse. Not
// thread-safe.
class Shelf {
 public:
  using Key = std::uint32_t;
  using Slot = std::uint32_t;
  static constexpr std::uint32_t kNone = UINT32_MAX;

  // `heat` has a value for each key, which may only rise. It must outlive the shelf.
  Shelf(Allocation allocation, std::size_t slot_bytes, std::span<const double> heat);

  [[nodiscard]] std::size_t capacity() const { return slots_.size(); }
  [[nodiscard]] const std::shared_ptr<Allocation>& allocation() const { return allocation_; }
  [[nodiscard]] std::byte* data(Slot slot) const {
    return allocation_->data() + slot * slot_bytes_;
  }
  [[nodiscard]] Slot slot_at(const std::byte* data) const {
    return static_cast<Slot>((data - allocation_->data()) / slot_bytes_);
  }
  // Both give kNone if there is none.
  [[nodiscard]] Slot slot_of(Key key) const { return slot_of_[key]; }
  [[nodiscard]] Key key_in(Slot slot) const { return slots_[slot].key; }
  // An empty slot is colder than any record.
  [[nodiscard]] double heat_in(Slot slot) const;

  // Of those that are not pinned.
  std::optional<Slot> coldest();
  // Empties and pins that one.
  std::optional<Slot> vacate();
  // Gives the slot to `key`, or with kNone empties it.
  void assign(Slot slot, Key key);
  // For a record that has just arrived. It may have come another way meanwhile.
  void assign_if_absent(Slot slot, Key key) {
    if (slot_of(key) == kNone) assign(slot, key);
  }
  void pin(Slot slot) { ++slots_[slot].pins; }
  void unpin(Slot slot);
  [[nodiscard]] bool is_pinned(Slot slot) const { return slots_[slot].pins > 0; }
  // Empties and unpins every slot.
  void clear();

 private:
  struct Entry {
    Key key = kNone;
    std::uint32_t pins = 0;
    std::optional<double> listed_heat{};
  };

  void list(Slot slot);
  void unlist(Slot slot);

  std::shared_ptr<Allocation> allocation_;
  std::size_t slot_bytes_;
  std::span<const double> heat_;
  std::vector<Entry> slots_;
  std::vector<Slot> slot_of_;
  // By their heat when they were listed. Only the front is kept true, so that a hit costs nothing.
  std::set<std::pair<double, Slot>> by_heat_;
};

}  // namespace overspill
