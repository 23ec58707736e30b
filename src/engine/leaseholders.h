#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

namespace overspill {

// Which threads have leases, so that one that finds the window full can wait for the others. It is
// thread-safe.
class Leaseholders {
 public:
  using Clock = std::chrono::steady_clock;

  // One thread's try for some leases. They count as held from now on, unless it is withdrawn.
  struct Attempt {
    std::thread::id thread;
    std::size_t leases = 0;
    std::uint64_t ended_before = 0;
  };
  Attempt attempt(std::size_t leases, bool backward);
  void withdraw(const Attempt& failed);
  // For each lease of an attempt that succeeded, on any thread.
  void end(std::thread::id holder);

  // Returns true once some lease has ended since the attempt, and false if none can be expected to:
  // the other holders are waiting too, or are keeping views. `since` is the time of the first try.
  bool await_room(const Attempt& failed, Clock::time_point since);

 private:
  struct Holder {
    std::size_t leases = 0;
    Clock::time_point last_attempt;
    // It is stuck for as long as this is the count of leases that have ended.
    std::optional<std::uint64_t> stuck_at;
  };
  void subtract(std::thread::id thread, std::size_t leases);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::thread::id, Holder> holders_;
  std::uint64_t ended_ = 0;
  // On a GPU, autograd has a thread of its own, and the caller's stands still while that works.
  std::thread::id first_caller_;
  bool has_several_callers_ = false;
};

}  // namespace overspill
