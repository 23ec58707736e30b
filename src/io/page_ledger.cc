#include "io/page_ledger.h"

#include <algorithm>
#include <vector>

#include "base/checksum.h"

namespace overspill {
namespace {

constexpr std::uint32_t kUnrecorded = 0;

std::vector<std::uint32_t> sums_of(std::span<const std::byte> pages) {
  std::vector<std::uint32_t> sums(pages.size() / kPageBytes);
  page_checksums(pages.data(), sums);
  std::ranges::replace(sums, kUnrecorded, ~kUnrecorded);
  return sums;
}

}  // namespace

void PageLedger::record(std::uint64_t offset, std::span<const std::byte> pages) {
  const auto sums = sums_of(pages);
  std::size_t page = offset / kPageBytes;
  const std::scoped_lock lock(mutex_);
  sums_.resize(std::max(sums_.size(), page + sums.size()), kUnrecorded);
  for (const std::uint32_t sum : sums) sums_[page++] = sum;
}

void PageLedger::forget(std::uint64_t offset, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const std::size_t end = std::min<std::size_t>(sums_.size(), (offset + bytes) / kPageBytes);
  for (std::size_t page = offset / kPageBytes; page < end; ++page) sums_[page] = kUnrecorded;
}

std::optional<std::uint64_t> PageLedger::find_damage(std::uint64_t offset,
                                                     std::span<const std::byte> pages) const {
  const auto sums = sums_of(pages);
  const std::size_t first = offset / kPageBytes;
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < sums.size() && first + i < sums_.size(); ++i) {
    const std::uint32_t recorded = sums_[first + i];
    if (recorded != kUnrecorded && recorded != sums[i]) return offset + i * kPageBytes;
  }
  return std::nullopt;
}

}  // namespace overspill
