#pragma once

#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>

namespace overspill {

// Called once when asynchronous work ends, with null on success. It must not throw or block.
using Done = std::function<void(std::exception_ptr)>;

// A callback to be called `count` (at least 1) times. The last call passes on the first error.
Done after_all(std::size_t count, Done done);

// A callback that goes on to `next` after success, and to `done` after failure.
Done then(std::function<void(Done)> next, Done done);

// Lets a thread start asynchronous work and wait for all of it.
class Waiter {
 public:
  Waiter() = default;
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  // Waits too, so that work cannot outlive the buffers of a caller that is unwinding.
  ~Waiter();

  // The result must be called exactly once.
  Done add();
  // Blocks until every callback has been called, then throws the first error.
  void wait();

 private:
  std::exception_ptr drain();

  std::mutex mutex_;
  std::condition_variable finished_;
  std::size_t pending_ = 0;
  std::exception_ptr error_;
};

// Runs `work` and returns what it threw, or null.
template <typename Work>
std::exception_ptr capture_error(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace overspill
