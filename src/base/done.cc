#include "base/done.h"

#include <memory>
#include <utility>

namespace overspill {

Done after_all(std::size_t count, Done done) {
  if (count == 1) return done;
  struct State {
    std::mutex mutex;
    std::size_t left = 0;
    std::exception_ptr error;
    Done done;
  };
  auto state = std::make_shared<State>();
  state->left = count;
  state->done = std::move(done);
  return [state](std::exception_ptr error) {
    {
      const std::scoped_lock lock(state->mutex);
      if (!state->error) state->error = std::move(error);
      if (--state->left > 0) return;
    }
    std::exchange(state->done, nullptr)(std::exchange(state->error, nullptr));
  };
}

Done then(std::function<void(Done)> next, Done done) {
  return [next = std::move(next), done = std::move(done)](std::exception_ptr error) {
    if (error) {
      done(std::move(error));
    } else {
      next(done);
    }
  };
}

Waiter::~Waiter() { drain(); }

Done Waiter::add() {
  const std::scoped_lock lock(mutex_);
  ++pending_;
  return [this](std::exception_ptr error) {
    const std::scoped_lock inner(mutex_);
    if (!error_) error_ = std::move(error);
    if (--pending_ == 0) finished_.notify_all();
  };
}

void Waiter::wait() {
  if (const auto error = drain()) std::rethrow_exception(error);
}

std::exception_ptr Waiter::drain() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [this] { return pending_ == 0; });
  return std::exchange(error_, nullptr);
}

}  // namespace overspill
