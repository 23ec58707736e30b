#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace overspill {

// Runs tasks by rank, lowest first, and in order of arrival within a rank. Thread-safe.
class Workers {
 public:
  Workers(const std::string& name, std::size_t threads);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  // Finishes the queued tasks first.
  ~Workers();

  // `task` must not throw.
  void submit(std::function<void()> task, std::uint64_t rank = 0);

  // Calls `body` with each index below `count`, on these threads and the calling thread, and waits.
  void parallel_for(std::size_t count, const std::function<void(std::size_t)>& body);

  [[nodiscard]] std::size_t size() const { return threads_.size(); }

 private:
  void work();
  void stop();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::multimap<std::uint64_t, std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace overspill
