#include "base/workers.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <utility>

#include "base/done.h"
#include "overspill/error.h"

namespace overspill {

Workers::Workers(const std::string& name, std::size_t threads) {
  try {
    for (std::size_t i = 0; i < threads; ++i) {
      threads_.emplace_back([this] { work(); });
      pthread_setname_np(threads_.back().native_handle(), ("spill-" + name).c_str());
    }
  } catch (const std::system_error& error) {
    stop();
    throw Error(std::string("cannot start a worker thread: ") + error.what() +
                ". Raise the limit on processes.");
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& thread : threads_) thread.join();
}

void Workers::submit(std::function<void()> task, std::uint64_t rank) {
  // Notifying under the lock lets the task's own completion lead to the workers' destruction.
  const std::scoped_lock lock(mutex_);
  tasks_.emplace(rank, std::move(task));
  wake_.notify_one();
}

void Workers::parallel_for(std::size_t count, const std::function<void(std::size_t)>& body) {
  std::atomic<std::size_t> next = 0;
  const auto take_indices = [&] {
    for (std::size_t index = next++; index < count; index = next++) body(index);
  };
  Waiter helpers;
  for (std::size_t i = 1; i < std::min(count, size()); ++i) {
    submit([&take_indices, done = helpers.add()] { done(capture_error(take_indices)); });
  }
  take_indices();
  helpers.wait();
}

void Workers::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    {
      const auto node = tasks_.extract(tasks_.begin());
      lock.unlock();
      node.mapped()();
    }
    lock.lock();
  }
}

}  // namespace overspill
