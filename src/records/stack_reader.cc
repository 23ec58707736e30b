#include "records/stack_reader.h"

#include <algorithm>

#include "base/bytes.h"

namespace overspill {
namespace {

// Each arrival costs the caller a batch of calls. With two, it computes while the link works.
constexpr std::size_t kArrivals = 2;
constexpr std::size_t kLeastArrivalBytes = 16 * kMiB;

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
  std::size_t record_bytes = 0;
  for (const Stack& stack : stacks_) record_bytes += stack.part_bytes;
  const std::size_t step =
      std::max(ceil_div(targets.size(), kArrivals), ceil_div(kLeastArrivalBytes, record_bytes));
  std::vector<std::pair<std::vector<Target>, std::vector<Copy>>> arrivals;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    auto& [own, copies] = i % step == 0 ? arrivals.emplace_back() : arrivals.back();
    const auto& [record, slot] = own.emplace_back(targets[i]);
    for (const auto& [home, part_bytes, offset] : stacks_) {
      copies.push_back({slot + offset, home.data + record * part_bytes, part_bytes});
    }
  }
  // The driver takes microseconds to queue each copy, for which the caller has better use.
  processors_.workers().submit(
      [&processors = processors_, name = name_, arrivals = std::move(arrivals), arrived] {
        for (const auto& each : arrivals) {
          processors.copy_across(Direction::kToGpu, each.second, name,
                                 [own = each.first, arrived](std::exception_ptr error) {
                                   arrived(own, std::move(error));
                                 });
        }
      });
}

void StackReader::read(std::vector<Target> targets, Arrived arrived) {
  if (targets.empty()) return;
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
