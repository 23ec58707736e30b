#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <span>

#include "base/bytes.h"

namespace overspill {

// The checksum of every page written to some address space. Ranges are whole pages. Thread-safe.
class PageLedger {
 public:
  // The RAM that it takes for a space of `bytes`.
  static std::size_t overhead(std::uint64_t bytes) {
    return bytes / kPageBytes * sizeof(std::uint32_t);
  }

  void record(std::uint64_t offset, std::span<const std::byte> pages);
  void forget(std::uint64_t offset, std::size_t bytes);
  // The offset of the first page that is not what was recorded. One never recorded may be anything.
  [[nodiscard]] std::optional<std::uint64_t> find_damage(std::uint64_t offset,
                                                         std::span<const std::byte> pages) const;

 private:
  mutable std::mutex mutex_;
  std::deque<std::uint32_t> sums_;  // By page.
};

}  // namespace overspill
