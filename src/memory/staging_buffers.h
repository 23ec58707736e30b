#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "memory/allocator.h"

namespace overspill {

// Equal staging buffers, pinned if possible in RAM, lent to callers in order of rank. Thread-safe.
class StagingBuffers {
 public:
  using Use = std::function<void(std::byte* buffer)>;

  // Throws BudgetError.
  StagingBuffers(Allocator& allocator, std::size_t buffer_bytes, std::size_t count,
                 Tier tier = Tier::kRam);

  // Replaces the buffers, if they are smaller. None may be in use. If it throws, they stay.
  void grow(std::size_t buffer_bytes);
  [[nodiscard]] std::size_t buffer_bytes() const { return buffer_bytes_; }

  // Calls `use` now if a buffer is free, and otherwise from the `give_back` that frees one.
  void borrow(std::size_t rank, Use use);
  void give_back(std::byte* buffer);

 private:
  Allocator& allocator_;
  std::size_t count_;
  Tier tier_;
  std::size_t buffer_bytes_ = 0;
  Allocation allocation_;
  std::mutex mutex_;
  std::vector<std::byte*> free_;
  std::multimap<std::size_t, Use> waiting_;
};

}  // namespace overspill
