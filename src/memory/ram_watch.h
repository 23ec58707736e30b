#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>

#include "base/system.h"
#include "base/workers.h"

namespace overspill {

// Follows the free RAM from a thread of its own, and empties the holes in malloc's heap before they
// can fill it. They grow to several times the size of the caller's tensors, and the kernel kills a
// process for them as for anything else. Thread-safe.
//
// Emptied pages are slow to use again, so it waits until half of the free memory has gone. With
// plenty free, it only looks a few times a second.
class RamWatch {
 public:
  explicit RamWatch(std::function<HostMemory()> measure);
  ~RamWatch();

  // As last seen. It costs nothing.
  [[nodiscard]] std::size_t free_bytes() const { return free_bytes_; }
  // Measures it now.
  HostMemory look();
  // The same, after emptying the holes.
  HostMemory trim();

 private:
  void run();

  std::function<HostMemory()> measure_;
  std::atomic<std::size_t> free_bytes_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  Workers thread_{"ram", 1};
};

}  // namespace overspill
