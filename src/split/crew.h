#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/workers.h"

namespace overspill {

// A wait that is usually over within microseconds. It soon lets other threads have the core.
class Spin {
 public:
  // Pauses briefly. Returns false once the wait is so long that the caller should sleep.
  bool pause();
  // For a wait that nothing will interrupt: once it is long, this sleeps for a moment.
  void pause_or_sleep();

 private:
  std::size_t pauses_ = 0;
  double since_ = 0;
};

// Threads for work that comes in bursts too short to wake them for. They spin between bursts, and
// sleep when none has come for a few milliseconds.
class Crew {
 public:
  // `threads` counts the one that calls `run`.
  explicit Crew(std::size_t threads);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  [[nodiscard]] std::size_t size() const { return stints_.size(); }

  // Calls `task`, which must not throw, with each index below `count`, and waits. Each thread
  // starts on an equal run of the indices, the caller on the first. One caller at a time.
  void run(std::size_t count, const std::function<void(std::size_t)>& task);
  // Has another thread call `errand`, which must not throw, and does not wait. If it blocks, the
  // others take that thread's tasks. It needs two threads, and no errand may be unfinished.
  void delegate(std::function<void()> errand);
  [[nodiscard]] bool has_errand() const { return has_errand_; }

 private:
  // The indices that one thread has left: the next in the low half, and their end in the high.
  struct alignas(64) Stint {
    std::atomic<std::uint64_t> indices = 0;
  };

  void wake();
  void serve(std::size_t own);
  void take_tasks(std::size_t own);

  std::vector<Stint> stints_;
  const std::function<void(std::size_t)>* task_ = nullptr;
  std::function<void()> errand_;
  std::atomic<bool> has_errand_ = false;
  alignas(64) std::atomic<std::size_t> unfinished_ = 0;
  alignas(64) std::atomic<std::uint32_t> bursts_ = 0;
  std::atomic<bool> is_stopping_ = false;
  Workers threads_;
};

}  // namespace overspill
