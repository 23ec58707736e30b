#include "memory/page_sweeper.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>

#include "base/bytes.h"
#include "base/done.h"

namespace overspill {
namespace {

constexpr std::chrono::milliseconds kSweepInterval{2};
constexpr std::size_t kSweepAfterBytes = kMiB;

std::size_t resident_file_bytes() {
  std::size_t ignored = 0;
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> ignored >> ignored >> pages;
  return pages * getpagesize();
}

class PageSweeper {
 public:
  // Never destroyed: mappings can outlive static destruction.
  static PageSweeper& instance() {
    static auto* const sweeper = new PageSweeper();
    return *sweeper;
  }

  void add(void* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    mappings_.emplace(data, bytes);
    // Without a thread the pages merely stay until the kernel wants them.
    if (!running_) running_ = !capture_error([this] { std::thread([this] { run(); }).detach(); });
  }

  void unmap(void* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    mappings_.erase(data);
    munmap(data, bytes);
  }

 private:
  PageSweeper() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     instance().running_ = false;
                     instance().mutex_.unlock();
                   });
  }

  void run() {
    for (std::size_t swept_level = 0;; std::this_thread::sleep_for(kSweepInterval)) {
      const std::size_t level = resident_file_bytes();
      const std::scoped_lock lock(mutex_);
      running_ = !mappings_.empty();
      if (!running_) return;
      swept_level = std::min(swept_level, level);
      if (level < swept_level + kSweepAfterBytes) continue;
      for (const auto& [data, bytes] : mappings_) madvise(data, bytes, MADV_DONTNEED);
      swept_level = resident_file_bytes();
    }
  }

  std::mutex mutex_;
  std::map<void*, std::size_t> mappings_;
  bool running_ = false;
};

}  // namespace

std::shared_ptr<void> swept_mapping(void* data, std::size_t bytes) {
  PageSweeper::instance().add(data, bytes);
  return {data, [bytes](void* mapping) { PageSweeper::instance().unmap(mapping, bytes); }};
}

}  // namespace overspill
