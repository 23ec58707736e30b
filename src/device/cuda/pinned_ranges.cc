#include "device/cuda/pinned_ranges.h"

#include <iterator>

namespace overspill {

void PinnedRanges::note(const CudaContext& context, std::byte* data, std::size_t bytes) {
  const CudaContext::Scope scope(context);
  CUdeviceptr on_gpu = 0;
  if (context.driver().cuMemHostGetDevicePointer(&on_gpu, data, 0) != CUDA_SUCCESS) return;
  const std::scoped_lock lock(mutex_);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are numbers.
  ranges_[data] = {bytes, reinterpret_cast<std::byte*>(on_gpu)};
}

void PinnedRanges::forget(const std::byte* data) noexcept {
  const std::scoped_lock lock(mutex_);
  ranges_.erase(data);
}

std::byte* PinnedRanges::on_gpu(const std::byte* data, std::size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto after = ranges_.upper_bound(data);
  if (after == ranges_.begin()) return nullptr;
  const auto& [start, range] = *std::prev(after);
  const auto offset = static_cast<std::size_t>(data - start);
  return offset + bytes <= range.bytes ? range.on_gpu + offset : nullptr;
}

}  // namespace overspill
