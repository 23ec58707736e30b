#include "memory/ram_watch.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/bytes.h"
#include "base/done.h"
#include "memory/resident_set.h"

namespace overspill {
namespace {

// So short that all the cores cannot touch more than a quarter of the free memory in it.
std::chrono::milliseconds pause_for(std::size_t free_bytes, std::size_t cores) {
  constexpr std::size_t kTouchedInAMillisecond = 2 * kMiB;  // By one core.
  return std::chrono::milliseconds(
      std::clamp<std::size_t>(free_bytes / 4 / (cores * kTouchedInAMillisecond), 2, 250));
}

}  // namespace

RamWatch::RamWatch(std::function<HostMemory()> measure)
    : measure_(std::move(measure)), free_bytes_(measure_().available_bytes) {
  thread_.submit([this] { capture_error([this] { run(); }); });
}

RamWatch::~RamWatch() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_one();
}

HostMemory RamWatch::look() {
  const HostMemory memory = measure_();
  free_bytes_ = memory.available_bytes;
  return memory;
}

HostMemory RamWatch::trim() {
  release_freed_memory();
  return look();
}

void RamWatch::run() {
  const std::size_t cores = usable_cores();
  std::size_t most_free = free_bytes_;  // Since the last trim.
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, pause_for(free_bytes_, cores), [this] { return stopping_; })) {
    const std::size_t free = look().available_bytes;
    most_free = free < most_free / 2 ? trim().available_bytes : std::max(most_free, free);
  }
}

}  // namespace overspill
