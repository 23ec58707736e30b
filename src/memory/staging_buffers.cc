#include "memory/staging_buffers.h"

#include <utility>

namespace overspill {

StagingBuffers::StagingBuffers(Allocator& allocator, std::size_t buffer_bytes, std::size_t count,
                               Tier tier)
    : allocator_(allocator), count_(count), tier_(tier) {
  grow(buffer_bytes);
}

void StagingBuffers::grow(std::size_t buffer_bytes) {
  if (buffer_bytes <= buffer_bytes_) return;
  allocation_ =
      allocator_.allocate(tier_, buffer_bytes * count_, tier_ == Tier::kRam, "staging buffers");
  const std::scoped_lock lock(mutex_);
  buffer_bytes_ = buffer_bytes;
  free_.clear();
  for (std::size_t i = 0; i < count_; ++i) free_.push_back(allocation_.data() + i * buffer_bytes);
}

void StagingBuffers::borrow(std::size_t rank, Use use) {
  std::unique_lock lock(mutex_);
  if (free_.empty()) {
    waiting_.emplace(rank, std::move(use));
    return;
  }
  std::byte* buffer = free_.back();
  free_.pop_back();
  lock.unlock();
  use(buffer);
}

void StagingBuffers::give_back(std::byte* buffer) {
  std::unique_lock lock(mutex_);
  if (waiting_.empty()) {
    free_.push_back(buffer);
    return;
  }
  const auto next = waiting_.extract(waiting_.begin());
  lock.unlock();
  next.mapped()(buffer);
}

}  // namespace overspill
