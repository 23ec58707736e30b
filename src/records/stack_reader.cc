#include "records/stack_reader.h"

namespace overspill {

void StackReader::read(std::vector<Target> targets, Arrived arrived) {
  for (const Target& target : targets) {
    const Done part_done = after_all(stacks_.size(), [target, arrived](std::exception_ptr error) {
      arrived({&target, 1}, std::move(error));
    });
    for (const Stack& stack : stacks_) {
      mover_.copy({stack.home + target.record * stack.part_bytes,
                   Place::of(Address{target.slot + stack.offset_in_slot, compute_tier_}),
                   stack.part_bytes, Priority::kDemand, name_},
                  part_done);
    }
  }
}

}  // namespace overspill
