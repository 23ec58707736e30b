#include "engine/leaseholders.h"

#include <algorithm>

namespace overspill {
namespace {

// A thread that has asked for nothing for this long is taken to be keeping views.
constexpr std::chrono::seconds kPatience{30};

}  // namespace

Leaseholders::Attempt Leaseholders::attempt(std::size_t leases, bool backward) {
  const std::scoped_lock lock(mutex_);
  const std::thread::id self = std::this_thread::get_id();
  if (!backward) {
    if (first_caller_ == std::thread::id()) first_caller_ = self;
    has_several_callers_ |= first_caller_ != self;
  }
  if (leases > 0) {
    Holder& holder = holders_[self];
    holder.leases += leases;
    holder.last_attempt = Clock::now();
  }
  return {self, leases, ended_};
}

void Leaseholders::withdraw(const Attempt& failed) {
  const std::scoped_lock lock(mutex_);
  subtract(failed.thread, failed.leases);
}

void Leaseholders::end(std::thread::id holder) {
  const std::scoped_lock lock(mutex_);
  ++ended_;
  subtract(holder, 1);
}

void Leaseholders::subtract(std::thread::id thread, std::size_t leases) {
  std::size_t& held = holders_[thread].leases;
  held -= leases;
  if (held == 0) holders_.erase(thread);
  changed_.notify_all();
}

bool Leaseholders::await_room(const Attempt& failed, Clock::time_point since) {
  std::unique_lock lock(mutex_);
  if (!has_several_callers_ || Clock::now() > since + kPatience) return false;
  const auto mark = [&](std::optional<std::uint64_t> stuck_at) {
    const auto own = holders_.find(failed.thread);
    if (own != holders_.end()) own->second.stuck_at = stuck_at;
  };
  const auto is_at_work = [&](const auto& each) {
    return each.second.stuck_at != ended_ && each.second.last_attempt > since - kPatience;
  };
  mark(failed.ended_before);
  changed_.wait_until(lock, since + kPatience, [&] {
    return ended_ != failed.ended_before || std::ranges::none_of(holders_, is_at_work);
  });
  mark(std::nullopt);
  return ended_ != failed.ended_before;
}

}  // namespace overspill
