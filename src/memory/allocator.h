#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "base/types.h"
#include "device/processors.h"

namespace overspill {

class Allocator;

// Page-aligned memory in RAM or on the GPU, padded to whole pages and charged to a budget.
class Allocation {
 public:
  Allocation() = default;

  explicit operator bool() const { return data_ != nullptr; }
  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t bytes() const { return data_ ? data_.get_deleter().bytes : 0; }
  [[nodiscard]] Tier tier() const { return data_.get_deleter().tier; }
  [[nodiscard]] bool pinned() const { return data_.get_deleter().pinned; }

 private:
  friend class Allocator;
  struct Release {
    Allocator* owner;
    Tier tier;
    std::size_t bytes;
    bool pinned;
    void operator()(std::byte* data) const noexcept;
  };

  std::unique_ptr<std::byte, Release> data_;
};

// The source of all the engine's large memory, and the keeper of its two budgets. Thread-safe.
// It must outlive its allocations.
class Allocator {
 public:
  explicit Allocator(Processors& processors) : processors_(processors) {}

  // Lowering a limit below what is in use only refuses further allocations.
  void set_limit(Tier tier, std::size_t bytes);

  // Returns an empty allocation if the budget or the system has no room. RAM that will be copied to
  // or from the GPU should ask to be pinned; if that is refused it is left pageable.
  Allocation try_allocate(Tier tier, std::size_t bytes, bool pin);
  // As above, but throws a BudgetError that names `purpose`.
  Allocation allocate(Tier tier, std::size_t bytes, bool pin, const std::string& purpose);

  struct Usage {
    std::size_t limit_bytes = 0;
    std::size_t used_bytes = 0;
    std::size_t peak_bytes = 0;
  };
  [[nodiscard]] Usage usage(Tier tier) const;
  void forget_peak(Tier tier);
  [[nodiscard]] bool pinning_refused() const { return most_pinned_bytes_ != SIZE_MAX; }

 private:
  friend struct Allocation::Release;
  bool charge(Tier tier, std::size_t bytes);
  void refund(Tier tier, std::size_t bytes);
  std::byte* map_host(std::size_t bytes);
  bool try_pin(std::byte* data, std::size_t bytes);
  void unpin(std::byte* data, std::size_t bytes);
  std::shared_ptr<void> pin_spare();

  Processors& processors_;
  mutable std::mutex mutex_;
  std::array<Usage, 2> usage_{};  // By Tier.
  // Some systems, such as WSL, cap what can be pinned, and the driver and the caller fail if none
  // is left. The spare is kept for them: the first refusal frees it, and sets the most to pin.
  std::mutex pinning_;
  std::shared_ptr<void> spare_;
  std::atomic<std::size_t> pinned_bytes_ = 0;
  std::atomic<std::size_t> most_pinned_bytes_ = SIZE_MAX;
};

// "gpu", "ram" or "disk": the name of the tier's budget.
const char* tier_name(Tier tier);

}  // namespace overspill
