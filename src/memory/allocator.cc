#include "memory/allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "memory/footprint.h"
#include "overspill/error.h"

namespace overspill {

const char* tier_name(Tier tier) {
  constexpr std::array kNames{"gpu", "ram", "disk"};
  return kNames[static_cast<std::size_t>(tier)];
}

void Allocation::Release::operator()(std::byte* data) const noexcept {
  if (tier == Tier::kGpu) {
    owner->processors_.gpu()->free(data);
  } else {
    if (pinned) owner->unpin(data, bytes);
    munmap(data, bytes);
  }
  owner->refund(tier, bytes);
}

void Allocator::set_limit(Tier tier, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  usage_[static_cast<std::size_t>(tier)].limit_bytes = bytes;
}

Allocator::Usage Allocator::usage(Tier tier) const {
  const std::scoped_lock lock(mutex_);
  return usage_[static_cast<std::size_t>(tier)];
}

void Allocator::forget_peak(Tier tier) {
  const std::scoped_lock lock(mutex_);
  Usage& usage = usage_[static_cast<std::size_t>(tier)];
  usage.peak_bytes = usage.used_bytes;
}

bool Allocator::charge(Tier tier, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  Usage& usage = usage_[static_cast<std::size_t>(tier)];
  if (usage.used_bytes + bytes > usage.limit_bytes) return false;
  usage.used_bytes += bytes;
  usage.peak_bytes = std::max(usage.peak_bytes, usage.used_bytes);
  return true;
}

void Allocator::refund(Tier tier, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  usage_[static_cast<std::size_t>(tier)].used_bytes -= bytes;
}

std::byte* Allocator::map_host(std::size_t bytes) {
  // Maps extra and trims it, because only aligned ranges get huge pages.
  const std::size_t slack = bytes >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapping =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  auto* data = static_cast<std::byte*>(mapping);
  if (slack > 0) {
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    const std::size_t head = round_up(address, kHugePageBytes) - address;
    if (head > 0) munmap(data, head);
    data += head;
    munmap(data + round_up(bytes, getpagesize()), slack - head);
    madvise(data, bytes, MADV_HUGEPAGE);
  }
  // Forking during direct I/O into shared pages could corrupt them.
  madvise(data, bytes, MADV_DONTFORK);
  // Touching it now, on all cores, also shows other automatic budgets that it is taken.
  processors_.workers().parallel_for(ceil_div(bytes, kHugePageBytes), [&](std::size_t i) {
    const std::size_t end = std::min(bytes, (i + 1) * kHugePageBytes);
    for (std::size_t at = i * kHugePageBytes; at < end; at += kPageBytes) data[at] = std::byte{0};
  });
  return data;
}

bool Allocator::try_pin(std::byte* data, std::size_t bytes) {
  const std::scoped_lock lock(pinning_);
  if (!spare_ && !pinning_refused()) spare_ = pin_spare();
  if (pinned_bytes_ + bytes > most_pinned_bytes_) return false;
  if (!processors_.gpu()->pin(data, bytes)) {
    most_pinned_bytes_ = pinned_bytes_.load();
    spare_.reset();
    return false;
  }
  pinned_bytes_ += bytes;
  return true;
}

void Allocator::unpin(std::byte* data, std::size_t bytes) {
  processors_.gpu()->unpin(data);
  pinned_bytes_ -= bytes;
}

std::shared_ptr<void> Allocator::pin_spare() {
  const std::size_t bytes = std::min(padded(usage(Tier::kRam).limit_bytes / 32), 64 * kMiB);
  std::byte* data = map_host(bytes);
  if (data == nullptr) return nullptr;
  Gpu* gpu = processors_.gpu();
  if (!gpu->pin(data, bytes)) {
    most_pinned_bytes_ = pinned_bytes_.load();
    munmap(data, bytes);
    return nullptr;
  }
  return {data, [=](void*) {
            gpu->unpin(data);
            munmap(data, bytes);
          }};
}

Allocation Allocator::try_allocate(Tier tier, std::size_t bytes, bool pin) {
  bytes = footprint(tier, bytes);
  if (bytes == 0 || !charge(tier, bytes)) return {};
  Gpu* gpu = processors_.gpu();
  std::byte* data = nullptr;
  const auto error =
      capture_error([&] { data = tier == Tier::kGpu ? gpu->allocate(bytes) : map_host(bytes); });
  if (data == nullptr) {
    refund(tier, bytes);
    if (error) std::rethrow_exception(error);
    return {};
  }
  const bool pinned = pin && tier == Tier::kRam && gpu != nullptr && try_pin(data, bytes);
  Allocation allocation;
  allocation.data_ = {data, Allocation::Release{this, tier, bytes, pinned}};
  return allocation;
}

Allocation Allocator::allocate(Tier tier, std::size_t bytes, bool pin, const std::string& purpose) {
  if (Allocation allocation = try_allocate(tier, bytes, pin)) return allocation;
  const Usage now = usage(tier);
  const std::string name = tier_name(tier);
  const bool over_budget = now.used_bytes + footprint(tier, bytes) > now.limit_bytes;
  throw BudgetError("cannot allocate " + format_bytes(bytes) + " for " + purpose + ", with " +
                    format_bytes(now.used_bytes) + " of the " + name + " budget of " +
                    format_bytes(now.limit_bytes) + " in use. " +
                    (over_budget ? "Raise " + name + ", or drop any views of weights that you keep."
                                 : "The memory itself has run out: lower " + name + "."));
}

}  // namespace overspill
