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

SmallCopies::SmallCopies(const KernelModule& module, const PinnedRanges& pinned)
    : module_(module), pinned_(pinned), kernel_(module.find_one("copy_words")) {}

std::optional<element::SmallCopy> SmallCopies::translate(Direction direction,
                                                         const Copy& copy) const {
  element::SmallCopy small{address_of(copy.to), address_of(copy.from),
                           static_cast<element::U32>(copy.bytes / element::kCopyWordBytes)};
  const bool to_gpu = direction == Direction::kToGpu;
  const std::byte* host = pinned_.on_gpu(to_gpu ? copy.from : copy.to, copy.bytes);
  if (copy.bytes > kMostBytes || host == nullptr) return std::nullopt;
  (to_gpu ? small.from : small.to) = address_of(host);
  if ((small.to | small.from | copy.bytes) % element::kCopyWordBytes != 0) return std::nullopt;
  return small;
}

bool SmallCopies::try_queue(Direction direction, std::span<const Copy> copies, CUstream stream) {
  if (copies.size() < 2) return false;
  std::vector<element::SmallCopy> all;
  all.reserve(copies.size());
  for (const Copy& copy : copies) {
    const auto small = translate(direction, copy);
    if (!small) return false;
    all.push_back(*small);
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
