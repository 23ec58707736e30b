#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "memory/allocator.h"

namespace overspill {

// One allocation of compute memory, lent out in slots to the tensors that pass through. Slots are
// reused because fresh memory is slow to fault in, and freeing GPU memory halts the GPU.
// Not thread-safe.
class Window {
 public:
  using Owner = std::size_t;
  // What evicting an owner would cost, or nothing if it must stay.
  using EvictionCost = std::function<std::optional<std::uint64_t>(Owner)>;

  struct Room {
    std::byte* data = nullptr;
    std::vector<Owner> victims;  // To be released before the room is taken.
  };

  Window() = default;
  explicit Window(Allocation allocation) : allocation_(std::move(allocation)) {}

  [[nodiscard]] std::size_t bytes() const { return allocation_.bytes(); }
  [[nodiscard]] std::vector<Owner> owners() const;

  // The lowest of the cheapest places for `bytes`.
  [[nodiscard]] std::optional<Room> find_room(std::size_t bytes, const EvictionCost& cost) const;
  void take(std::byte* data, std::size_t bytes, Owner owner);
  // `data` is anywhere in the slot's first page.
  void release(std::byte* data);

 private:
  struct Slot {
    std::size_t bytes;
    Owner owner;
  };

  Allocation allocation_;
  std::map<std::size_t, Slot> slots_;  // By offset.
};

}  // namespace overspill
