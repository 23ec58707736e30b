#include "predict/cost_memory.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/bytes.h"

namespace overspill::cost {
namespace {

// The rules of PyTorch's default CUDA allocator: best fit within segments that are kept when they
// fall free, with requests of up to 1 MiB in segments of their own.
class CachingAllocator {
 public:
  explicit CachingAllocator(std::size_t limit) : limit_(limit) {}

  [[nodiscard]] std::size_t peak() const { return peak_; }

  std::size_t allocate(std::size_t bytes) {
    bytes = round_up(bytes, 512);
    const bool small = bytes <= kMiB;
    const auto fit = free_.lower_bound({small, bytes, 0});
    const bool found = fit != free_.end() && std::get<0>(*fit) == small;
    const std::size_t address = found ? std::get<2>(*fit) : add_segment(bytes, small);
    Span& span = spans_.at(address);
    free_.erase({small, span.bytes, address});
    span.is_free = false;
    if (const std::size_t rest = span.bytes - bytes; small ? rest > 0 : rest > kMiB) {
      span.bytes = bytes;
      add_free(address + bytes, {rest, span.segment, small});
    }
    return address;
  }

  void release(std::size_t address) {
    Span freed = spans_.extract(address).mapped();
    const auto absorb = [&](auto other) {
      if (!other->second.is_free || other->second.segment != freed.segment) return;
      free_.erase({freed.small, other->second.bytes, other->first});
      freed.bytes += other->second.bytes;
      address = std::min(address, other->first);
      spans_.erase(other);
    };
    if (const auto after = spans_.lower_bound(address); after != spans_.end()) absorb(after);
    if (const auto after = spans_.lower_bound(address); after != spans_.begin()) {
      absorb(std::prev(after));
    }
    add_free(address, freed);
  }

 private:
  struct Span {
    std::size_t bytes = 0;
    std::size_t segment = 0;  // Its address.
    bool small = false;
    bool is_free = true;
  };

  void add_free(std::size_t address, Span span) {
    span.is_free = true;
    spans_[address] = span;
    free_.emplace(span.small, span.bytes, address);
  }

  std::size_t add_segment(std::size_t bytes, bool small) {
    bytes = !small && bytes < 10 * kMiB ? 20 * kMiB : round_up(bytes, 2 * kMiB);
    if (held_ + bytes > limit_) give_back_free_segments();
    const std::size_t address = end_;
    end_ += bytes;
    held_ += segments_[address] = bytes;
    peak_ = std::max(peak_, held_);
    add_free(address, {bytes, address, small});
    return address;
  }

  void give_back_free_segments() {
    std::erase_if(segments_, [&](const auto& segment) {
      const auto [address, bytes] = segment;
      const Span span = spans_.at(address);
      if (!span.is_free || span.bytes != bytes) return false;
      free_.erase({span.small, bytes, address});
      spans_.erase(address);
      held_ -= bytes;
      return true;
    });
  }

  std::size_t limit_;
  std::size_t end_ = 0;
  std::size_t held_ = 0;
  std::size_t peak_ = 0;
  std::map<std::size_t, std::size_t> segments_;                // Bytes, by address.
  std::map<std::size_t, Span> spans_;                          // By address.
  std::set<std::tuple<bool, std::size_t, std::size_t>> free_;  // Small, bytes and address.
};

}  // namespace

std::size_t live_peak(std::span<const MemoryEvent> pass) {
  std::map<std::size_t, std::size_t> sizes;
  std::size_t live = 0;
  std::size_t peak = 0;
  for (const auto [id, bytes] : pass) {
    live = live - sizes[id] + bytes;
    sizes[id] = bytes;
    peak = std::max(peak, live);
  }
  return peak;
}

std::size_t stranded_in_heap(std::span<const MemoryEvent> pass) {
  constexpr std::size_t kAlwaysMappedBytes = 32 * kMiB;  // glibc's DEFAULT_MMAP_THRESHOLD_MAX.
  constexpr std::size_t kCachedSlivers = 7;              // Its TCACHE_FILL_COUNT.
  std::map<std::size_t, std::size_t> counts;             // By size.
  std::size_t stranded = 0;
  for (const MemoryEvent& each : pass) {
    if (each.bytes < kAlwaysMappedBytes && ++counts[each.bytes] <= kCachedSlivers)
      stranded += each.bytes;
  }
  return stranded;
}

std::size_t cached_peak(std::span<const MemoryEvent> pass, std::size_t limit) {
  CachingAllocator allocator(limit);
  // The second pass finds other segments free than the first, and so may need more.
  for (int repeat = 0; repeat < 2; ++repeat) {
    std::map<std::size_t, std::size_t> addresses;
    for (const auto [id, bytes] : pass) {
      if (const auto earlier = addresses.extract(id)) allocator.release(earlier.mapped());
      if (bytes > 0) addresses[id] = allocator.allocate(bytes);
    }
    for (const auto& [id, address] : addresses) allocator.release(address);
  }
  return allocator.peak();
}

}  // namespace overspill::cost
