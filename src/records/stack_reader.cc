#include "records/stack_reader.h"

#include <algorithm>

#include "base/bytes.h"

namespace overspill {
namespace {

// Hearing of each copy's end would take longer than starting it does.
constexpr std::size_t kBytesPerArrival = 16 * kMiB;

}  // namespace

std::vector<std::byte*> StackReader::parts_of(const Target& target) const {
  std::vector<std::byte*> parts;
  for (const Stack& stack : stacks_) {
    const bool skews = slot_kind_ == Place::Kind::kSkewed && stack.home.source != nullptr;
    parts.push_back(target.slot + stack.offset_in_slot +
                    (skews ? stack.home.source->skew_at(target.record * stack.part_bytes) : 0));
  }
  return parts;
}

bool StackReader::only_crosses_the_link() const {
  const auto is_pinned = [](const Stack& each) { return each.home.kind == Place::Kind::kPinned; };
  return slot_kind_ == Place::Kind::kGpu && std::ranges::all_of(stacks_, is_pinned);
}

void StackReader::copy_across(std::span<const Target> targets, const Arrived& arrived) {
  for (auto next = targets.begin(); next != targets.end();) {
    const auto first = next;
    std::vector<Copy> copies;
    for (std::size_t bytes = 0; next != targets.end() && bytes < kBytesPerArrival; ++next) {
      for (const auto& [home, part_bytes, offset] : stacks_) {
        copies.push_back({next->slot + offset, home.data + next->record * part_bytes, part_bytes});
        bytes += part_bytes;
      }
    }
    processors_.copy_across(Direction::kToGpu, std::move(copies), name_,
                            [own = std::vector(first, next), arrived](std::exception_ptr error) {
                              arrived(own, std::move(error));
                            });
  }
}

void StackReader::read(std::vector<Target> targets, Arrived arrived) {
  if (only_crosses_the_link()) return copy_across(targets, arrived);
  for (const Target& target : targets) {
    const Done part_done = after_all(stacks_.size(), [target, arrived](std::exception_ptr error) {
      arrived({&target, 1}, std::move(error));
    });
    const std::vector<std::byte*> parts = parts_of(target);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Stack& stack = stacks_[i];
      mover_.copy({stack.home + target.record * stack.part_bytes,
                   {slot_kind_, parts[i]},
                   stack.part_bytes,
                   Priority::kDemand,
                   name_},
                  part_done);
    }
  }
}

}  // namespace overspill
