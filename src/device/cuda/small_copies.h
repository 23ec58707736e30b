#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "device/cuda/kernel_module.h"
#include "device/gpu.h"
#include "kernels/copies.h"

namespace overspill {

// Makes many small copies between the GPU and pinned RAM with one kernel. The driver takes longer
// to queue each of them than the link takes to carry it. Thread-safe.
class SmallCopies {
 public:
  // Both must outlive this.
  SmallCopies(const CudaContext& context, const KernelModule& module);

  // For host memory that has just been pinned, and that is about to be unpinned.
  void note_pinned(std::byte* data, std::size_t bytes);
  void forget(const std::byte* data) noexcept;

  // Queues all of them on `stream`. If they do not suit the kernel, it queues none and returns
  // false. Throws Error.
  bool try_queue(Direction direction, std::span<const Copy> copies, CUstream stream);

 private:
  struct Mapping {
    std::size_t bytes = 0;
    CUdeviceptr on_gpu = 0;
  };

  // Expects the lock to be held.
  [[nodiscard]] std::optional<element::SmallCopy> translate(Direction direction,
                                                            const Copy& copy) const;

  const CudaContext& context_;
  const KernelModule& module_;
  CUfunction kernel_;
  std::mutex mutex_;
  std::map<CUdeviceptr, Mapping> mappings_;  // By where each starts on the host.
};

}  // namespace overspill
