#include <algorithm>
#include <cstring>

#include "base/bytes.h"
#include "store/store.h"

namespace overspill {

void Store::reserve(ExtentId id) {
  Lock lock(mutex_);
  Extent& extent = extents_[id];
  changed_.wait(lock, [&] { return !extent.reserved; });
  extent.reserved = true;
  ++background_work_;
}

Store::Route Store::open(ExtentId id, bool write) {
  Lock lock(mutex_);
  Extent& extent = extents_[id];
  if (write) reserve_space(lock, extent);
  changed_.wait(lock, [&] { return !extent.in_transit(); });
  rethrow_failure();
  // A leased slot is changed where it is, so that its holder never sees a stale value.
  if (extent.slot_current && (extent.dirty || extent.leases > 0)) {
    if (write) extent.dirty = true;
    return {extent.slot_place(), extent.slot_place()};
  }
  if (!write) return {readable_home(extent), {}};
  drop_slot(extent);
  fetch_wanted();
  return {readable_home(extent), writable_home(extent)};
}

void Store::close(ExtentId id, bool written) {
  const Lock lock(mutex_);
  Extent& extent = extents_[id];
  extent.reserved = false;
  if (written) {
    extent.defined = true;
    extent.source_current = false;
  }
  start_save_if_due(extent);
  finish_background_work(nullptr);
}

void Store::await_reservations(std::span<const ExtentId> ids) {
  Lock lock(mutex_);
  for (const ExtentId id : ids) changed_.wait(lock, [&] { return !extents_[id].reserved; });
  rethrow_failure();
}

void Store::await_changes(std::span<const ExtentId> ids) {
  Lock lock(mutex_);
  for (const ExtentId id : ids) {
    const Extent& extent = extents_[id];
    changed_.wait(lock, [&] {
      return !extent.reserved && !extent.saving && (extent.writers == 0 || extent.releasing == 0);
    });
  }
  rethrow_failure();
}

std::shared_ptr<void> Store::withhold(const std::vector<ExtentId>& ids) {
  std::shared_ptr<void> withholding(nullptr, [this, ids](void*) {
    const Lock lock(mutex_);
    for (const ExtentId id : ids) extents_[id].withheld = false;
  });
  Lock lock(mutex_);
  for (const ExtentId id : ids) extents_[id].withheld = true;
  want({});
  for (const ExtentId id : ids) {
    changed_.wait(lock, [&] { return !extents_[id].reserved && !extents_[id].in_transit(); });
  }
  rethrow_failure();
  return withholding;
}

bool Store::has_failed() const {
  const Lock lock(mutex_);
  return failure_ != nullptr;
}

bool Store::is_updating() const {
  const Lock lock(mutex_);
  return std::ranges::any_of(extents_, &Extent::reserved);
}

void Store::fail(std::exception_ptr error) {
  const Lock lock(mutex_);
  if (!failure_) failure_ = std::move(error);
}

std::byte* Store::home_in_ram(ExtentId id, bool write) {
  const Lock lock(mutex_);
  Extent& extent = extents_[id];
  const bool slot_is_busy = extent.leases > 0 || extent.dirty || extent.in_transit();
  if (extent.home() != Tier::kRam || (extent.slot != nullptr && slot_is_busy)) return nullptr;
  if (write) {
    drop_slot(extent);
    extent.defined = true;
    extent.source_current = false;
  }
  return extent.memory.data();
}

const std::byte* Store::current_home_in_ram(ExtentId id) const {
  const Lock lock(mutex_);
  const Extent& extent = extents_[id];
  const bool changes = extent.writers > 0 || extent.dirty || extent.saving || extent.reserved;
  return extent.home() == Tier::kRam && !changes ? extent.memory.data() : nullptr;
}

Place Store::place_of_home(ExtentId id) const {
  const Lock lock(mutex_);
  rethrow_failure();
  return readable_home(extents_[id]);
}

const std::string& Store::name_of(ExtentId id) const {
  const Lock lock(mutex_);
  return extents_[id].name;
}

void Store::read(ExtentId id, std::size_t offset, std::size_t bytes, Place to) {
  gather(id, {&offset, 1}, bytes, to);
}

void Store::gather(ExtentId id, std::span<const std::size_t> offsets, std::size_t bytes, Place to) {
  reserve(id);
  const auto error = capture_error([&] {
    Waiter waiter;
    const Place from = open(id, false).from;
    if (from.in_ram() && to.in_ram()) {
      // Less than this takes less time to copy than a worker takes to wake.
      const std::size_t step = ceil_div(kMiB, bytes + 1);
      return processors_.workers().parallel_for(
          ceil_div(offsets.size(), step), [&](std::size_t task) {
            for (auto i = task * step; i < std::min((task + 1) * step, offsets.size()); ++i) {
              std::memcpy(to.data + i * bytes, from.data + offsets[i], bytes);
            }
          });
    }
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      mover_.copy({from + offsets[i], to + i * bytes, bytes, Priority::kDemand, name_of(id)},
                  waiter.add());
    }
    waiter.wait();
  });
  close(id, false);
  if (error) std::rethrow_exception(error);
}

void Store::write(ExtentId id, std::size_t offset, std::size_t bytes, Place from) {
  reserve(id);
  const auto error = capture_error([&] {
    Waiter waiter;
    const Place to = open(id, true).to + offset;
    mover_.copy({from, to, bytes, Priority::kDemand, name_of(id)}, waiter.add());
    waiter.wait();
  });
  close(id, !error);
  if (error) std::rethrow_exception(error);
}

}  // namespace overspill
