#pragma once

#include <cstddef>
#include <map>
#include <mutex>

#include "device/cuda/context.h"

namespace overspill {

// The addresses at which kernels reach pinned RAM. Thread-safe.
class PinnedRanges {
 public:
  // For host memory that has just been pinned, and that is about to be unpinned.
  void note(const CudaContext& context, std::byte* data, std::size_t bytes);
  void forget(const std::byte* data) noexcept;

  // Null unless all of these bytes are in one range. It makes no call to the driver.
  [[nodiscard]] std::byte* on_gpu(const std::byte* data, std::size_t bytes) const;

 private:
  struct Range {
    std::size_t bytes = 0;
    std::byte* on_gpu = nullptr;
  };

  mutable std::mutex mutex_;
  std::map<const std::byte*, Range> ranges_;  // By where each starts on the host.
};

}  // namespace overspill
