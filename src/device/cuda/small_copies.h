#pragma once

#include <optional>
#include <span>

#include "device/cuda/kernel_module.h"
#include "device/cuda/pinned_ranges.h"
#include "device/gpu.h"
#include "kernels/copies.h"

namespace overspill {

// Makes many small copies between the GPU and pinned RAM with one kernel. The driver takes longer
// to queue each of them than the link takes to carry it. Thread-safe.
class SmallCopies {
 public:
  // Both must outlive this.
  SmallCopies(const KernelModule& module, const PinnedRanges& pinned);

  // Queues all of them on `stream`. If they do not suit the kernel, it queues none and returns
  // false. Throws Error.
  bool try_queue(Direction direction, std::span<const Copy> copies, CUstream stream);

 private:
  [[nodiscard]] std::optional<element::SmallCopy> translate(Direction direction,
                                                            const Copy& copy) const;

  const KernelModule& module_;
  const PinnedRanges& pinned_;
  CUfunction kernel_;
};

}  // namespace overspill
