#include "device/cuda/small_copies.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "base/bytes.h"

namespace overspill {
namespace {

// Larger copies are left to the copy engines, which take no cores from compute.
constexpr std::size_t kMostBytes = 64 * kKiB;

}  // namespace

SmallCopies::SmallCopies(const CudaContext& context, const KernelModule& module)
    : context_(context), module_(module), kernel_(module.find_one("copy_words")) {}

void SmallCopies::note_pinned(std::byte* data, std::size_t bytes) {
  const CudaContext::Scope scope(context_);
  CUdeviceptr on_gpu = 0;
  if (context_.driver().cuMemHostGetDevicePointer(&on_gpu, data, 0) != CUDA_SUCCESS) return;
  const std::scoped_lock lock(mutex_);
  mappings_[address_of(data)] = {bytes, on_gpu};
}

void SmallCopies::forget(const std::byte* data) noexcept {
  const std::scoped_lock lock(mutex_);
  mappings_.erase(address_of(data));
}

std::optional<element::SmallCopy> SmallCopies::translate(Direction direction,
                                                         const Copy& copy) const {
  element::SmallCopy small{address_of(copy.to), address_of(copy.from),
                           static_cast<element::U32>(copy.bytes / element::kCopyWordBytes)};
  element::U64& host = direction == Direction::kToGpu ? small.from : small.to;
  const auto after = mappings_.upper_bound(host);
  if (copy.bytes > kMostBytes || after == mappings_.begin()) return std::nullopt;
  const auto& [start, mapping] = *std::prev(after);
  if (host + copy.bytes > start + mapping.bytes) return std::nullopt;
  host = mapping.on_gpu + (host - start);
  if ((small.to | small.from | copy.bytes) % element::kCopyWordBytes != 0) return std::nullopt;
  return small;
}

bool SmallCopies::try_queue(Direction direction, std::span<const Copy> copies, CUstream stream) {
  if (copies.size() < 2) return false;
  std::vector<element::SmallCopy> all;
  all.reserve(copies.size());
  {
    const std::scoped_lock lock(mutex_);
    for (const Copy& copy : copies) {
      const auto small = translate(direction, copy);
      if (!small) return false;
      all.push_back(*small);
    }
  }
  element::CopyArgs args{};
  void* argument = &args;
  for (std::size_t first = 0; first < all.size(); first += element::kMostCopies) {
    const std::size_t count = std::min<std::size_t>(element::kMostCopies, all.size() - first);
    std::copy_n(&all[first], count, std::begin(args.copies));
    module_.launch(kernel_, count, stream, &argument);
  }
  return true;
}

}  // namespace overspill
