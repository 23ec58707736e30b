#include "records/stack_reader.h"

namespace overspill {

std::vector<std::byte*> StackReader::parts_of(const Target& target) const {
  std::vector<std::byte*> parts;
  for (const Stack& stack : stacks_) {
    const bool skews = slot_kind_ == Place::Kind::kSkewed && stack.home.source != nullptr;
    parts.push_back(target.slot + stack.offset_in_slot +
                    (skews ? stack.home.source->skew_at(target.record * stack.part_bytes) : 0));
  }
  return parts;
}

void StackReader::read(std::vector<Target> targets, Arrived arrived) {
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
