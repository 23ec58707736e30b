#include "store/store.h"

#include <algorithm>

#include "base/bytes.h"
#include "overspill/error.h"

namespace overspill {

using Reason = StallMeter::Reason;

Store::Store(Processors& processors, Allocator& allocator, Scratch& scratch, Mover& mover)
    : processors_(processors), allocator_(allocator), scratch_(scratch), mover_(mover) {}

Store::~Store() {
  Lock lock(mutex_);
  want({});
  changed_.wait(lock, [this] { return background_work_ == 0; });
}

ExtentId Store::add(std::string name, std::size_t bytes, bool crosses_link, Source source) {
  const Lock lock(mutex_);
  if (free_ids_.empty()) {
    free_ids_.push_back(extents_.size());
    extents_.emplace_back();
  }
  const ExtentId id = free_ids_.back();
  free_ids_.pop_back();
  Extent& extent = extents_[id];
  extent.name = std::move(name);
  extent.bytes = bytes;
  extent.crosses_link = crosses_link;
  extent.defined = extent.source_current = !source.ranges.empty();
  extent.source = std::move(source);
  return id;
}

std::vector<std::byte*> Store::acquire(std::span<const ExtentId> ids, bool write, Stream stream,
                                       std::span<const ExtentId> upcoming) {
  Lock lock(mutex_);
  wait_in_line(lock, ids, write, stream, upcoming);
  std::vector<std::byte*> addresses;
  addresses.reserve(ids.size());
  for (const ExtentId id : ids) {
    Extent& extent = extents_[id];
    ++extent.leases;
    if (write) {
      ++extent.writers;
      extent.defined = true;
      extent.source_current = extent.spent = false;
      extent.dirty = extent.slot_current = extent.slot != nullptr;
    }
    addresses.push_back(in_place(extent) ? extent.memory.data() : extent.slot);
  }
  return addresses;
}

const std::byte* Store::acquire_if_loaded(ExtentId id) {
  const Lock lock(mutex_);
  Extent& extent = extents_[id];
  if (in_place(extent) || !extent.slot_current || obstacle(extent, false)) return nullptr;
  ++extent.leases;
  return extent.slot;
}

void Store::wait_in_line(Lock& lock, std::span<const ExtentId> ids, bool write, Stream stream,
                         std::span<const ExtentId> upcoming) {
  // A full disk found during the write-back would lose data.
  for (const ExtentId id : write ? ids : std::span<const ExtentId>())
    reserve_space(lock, extents_[id]);
  // What is ready need not wait for another thread's demand.
  const auto is_ready = [&](ExtentId id) { return !obstacle(extents_[id], write); };
  changed_.wait(lock, [&] { return demand_.empty() || std::ranges::all_of(ids, is_ready); });
  if (!demand_.empty()) return rethrow_failure();

  std::vector<ExtentId> surprises;
  for (const ExtentId id : ids) {
    extents_[id].load_error = nullptr;
    if (extents_[id].wanted_rank == Extent::kUnwanted && !write) surprises.push_back(id);
  }
  demand_ = ids;
  want(upcoming);
  const auto error = capture_error([&] { wait_for_demand(lock, write, stream, surprises); });
  demand_ = {};
  want(error ? std::span<const ExtentId>() : upcoming);
  changed_.notify_all();
  if (error) std::rethrow_exception(error);
}

void Store::wait_for_demand(Lock& lock, bool write, Stream stream,
                            std::span<const ExtentId> surprises) {
  std::optional<StallMeter> meter;
  bool compacted = false;
  fetch_wanted();
  for (std::size_t rank = 0; rank < demand_.size();) {
    rethrow_failure();
    const ExtentId id = wanted_[rank];
    const Extent& extent = extents_[id];
    if (extent.load_error) std::rethrow_exception(extent.load_error);
    const auto reason = obstacle(extent, write);
    if (!reason) {
      ++rank;
    } else if (background_work_ > 0) {
      if (!meter) meter.emplace(processors_, stream);
      changed_.wait(lock);
      const bool surprise = reason == Reason::kLoad && std::ranges::count(surprises, id) > 0;
      meter->charge(surprise ? Reason::kUnpredictedLoad : *reason, extent.name);
      rank = 0;  // One that was ready may have started to be saved meanwhile.
    } else if (!std::exchange(compacted, true)) {
      // The demand's own slots may be splitting the free space.
      drop_idle_slots();
      fetch_wanted();
      rank = 0;
    } else {
      throw_no_room();
    }
  }
}

std::optional<Reason> Store::obstacle(const Extent& extent, bool write) const {
  if (extent.reserved) return Reason::kUpdate;
  if (in_place(extent)) return std::nullopt;
  if (extent.slot == nullptr || (write && extent.saving)) return Reason::kRoom;
  if (extent.loading || (extent.defined && !extent.slot_current)) return Reason::kLoad;
  return std::nullopt;
}

void Store::throw_no_room() const {
  std::size_t needed = 0;
  for (std::size_t rank = 0; rank < demand_.size(); ++rank)
    needed += padded(extents_[wanted_[rank]].bytes);
  std::size_t held = 0;
  for (const ExtentId id : window_.owners())
    held += extents_[id].leases > 0 ? extents_[id].bytes : 0;
  throw BudgetError("no room for " + extents_[wanted_.front()].name + ": it needs " +
                    format_bytes(needed) + " of the " + format_bytes(window_.bytes()) +
                    " that tensors pass through, and others in use hold " + format_bytes(held) +
                    ". Raise " + tier_name(processors_.compute_tier()) +
                    ", or drop any views of weights that you keep.");
}

void Store::release(ExtentId id, bool write, Stream stream) {
  Extent* extent = nullptr;
  {
    const Lock lock(mutex_);
    extent = &extents_[id];
    ++extent->releasing;
    ++background_work_;
  }
  processors_.fence(stream, [this, extent, write](std::exception_ptr error) {
    const Lock lock(mutex_);
    --extent->releasing;
    --extent->leases;
    if (write) --extent->writers;
    start_save_if_due(*extent);
    finish_background_work(std::move(error));
  });
}

void Store::release_together(std::vector<ExtentId> ids, std::optional<Stream> stream) {
  {
    const Lock lock(mutex_);
    for (const ExtentId id : ids) ++extents_[id].releasing;
    ++background_work_;
  }
  auto finish = [this, ids = std::move(ids)](std::exception_ptr error) {
    const Lock lock(mutex_);
    for (const ExtentId id : ids) {
      --extents_[id].releasing;
      --extents_[id].leases;
      start_save_if_due(extents_[id]);
    }
    finish_background_work(std::move(error));
  };
  stream ? processors_.fence(*stream, std::move(finish)) : finish(nullptr);
}

void Store::prefetch(std::span<const ExtentId> upcoming) {
  const Lock lock(mutex_);
  want(upcoming);
  fetch_wanted();
}

void Store::discard(ExtentId id) {
  const Lock lock(mutex_);
  extents_[id].defined = false;
}

void Store::mark_spent(ExtentId id) {
  const Lock lock(mutex_);
  extents_[id].spent = true;
}

bool Store::leased(ExtentId id) const {
  const Lock lock(mutex_);
  return extents_[id].leases > extents_[id].releasing;
}

bool Store::window_in_use() const {
  const Lock lock(mutex_);
  return std::ranges::any_of(window_.owners(), [this](ExtentId id) {
    return extents_[id].leases > extents_[id].releasing;
  });
}

void Store::drain() {
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return background_work_ == 0; });
  rethrow_failure();
}

// Ranks the demand, then as much of the forecast as the window could hold beside it.
void Store::want(std::span<const ExtentId> upcoming) {
  for (const ExtentId id : wanted_) extents_[id].wanted_rank = Extent::kUnwanted;
  wanted_.clear();
  std::size_t total = 0;
  const auto append = [&](ExtentId id) {
    Extent& extent = extents_[id];
    // A forecast may name one that has been removed.
    if (extent.wanted_rank != Extent::kUnwanted || extent.bytes == 0) return;
    extent.wanted_rank = wanted_.size();
    wanted_.push_back(id);
    if (!in_place(extent)) total += padded(extent.bytes);
  };
  std::ranges::for_each(demand_, append);
  for (const ExtentId id : upcoming) {
    if (total >= window_.bytes()) break;
    if (!extents_[id].withheld) append(id);
  }
}

// Stops at the first extent that has to wait, so that later ones do not take its room.
void Store::fetch_wanted() {
  if (failure_) return;
  for (const ExtentId id : wanted_) {
    Extent& extent = extents_[id];
    if (in_place(extent) || extent.load_error) continue;
    if (extent.reserved || (extent.slot == nullptr && !find_slot(id))) return;
    if (extent.spent && extent.wanted_rank >= demand_.size()) continue;
    if (extent.defined && !extent.slot_current && !extent.loading) start_load(extent);
  }
}

bool Store::find_slot(ExtentId id) {
  Extent& extent = extents_[id];
  // Only a demand displaces what is forecast, and only when waiting would free nothing.
  const bool desperate = extent.wanted_rank < demand_.size() && background_work_ == 0;
  const auto cost = [&](ExtentId owner) -> std::optional<std::uint64_t> {
    const Extent& other = extents_[owner];
    if (other.leases > 0 || other.reserved || other.in_transit() || other.unsaved()) return {};
    if (other.wanted_rank == Extent::kUnwanted) return other.defined ? other.bytes : 0;
    if (!desperate || other.wanted_rank < demand_.size()) return {};
    return other.bytes + window_.bytes();
  };
  const bool skews = extent.bytes >= least_skewed_bytes_ && extent.source_current;
  const std::size_t skew = skews ? extent.source.skew_at(0) : 0;
  const auto room = window_.find_room(skew + extent.bytes, cost);
  if (!room) return false;
  for (const ExtentId victim : room->victims) drop_slot(extents_[victim]);
  window_.take(room->data, skew + extent.bytes, id);
  extent.slot = room->data + skew;
  extent.slot_kind = processors_.gpu() != nullptr ? Place::Kind::kGpu
                     : skews                      ? Place::Kind::kSkewed
                                                  : Place::Kind::kAligned;
  return true;
}

void Store::drop_slot(Extent& extent) {
  if (extent.slot != nullptr) window_.release(extent.slot);
  extent.slot = nullptr;
  extent.slot_current = extent.dirty = false;
}

// Expects no background work.
void Store::drop_idle_slots() {
  for (const ExtentId id : window_.owners()) {
    if (extents_[id].leases == 0 && !extents_[id].unsaved()) drop_slot(extents_[id]);
  }
}

void Store::start_load(Extent& extent) {
  extent.loading = true;
  ++background_work_;
  const Priority priority =
      extent.wanted_rank < demand_.size() ? Priority::kDemand : Priority::kPrefetch;
  mover_.copy({readable_home(extent), extent.slot_place(), extent.bytes, priority, extent.name},
              [this, &extent](std::exception_ptr error) {
                const Lock lock(mutex_);
                extent.loading = false;
                extent.slot_current = !error;
                extent.load_error = std::move(error);
                finish_background_work(nullptr);
              });
}

void Store::start_save_if_due(Extent& extent) {
  if (!extent.unsaved() || extent.writers > 0 || extent.saving || extent.reserved) return;
  Place home;
  if (auto error = capture_error([&] { home = writable_home(extent); })) {
    if (!failure_) failure_ = std::move(error);
    return;
  }
  extent.dirty = false;
  extent.saving = true;
  ++background_work_;
  mover_.copy({extent.slot_place(), home, extent.bytes, Priority::kWriteBack, extent.name},
              [this, &extent](std::exception_ptr error) {
                const Lock lock(mutex_);
                extent.saving = false;
                finish_background_work(std::move(error));
              });
}

void Store::finish_background_work(std::exception_ptr fatal_error) {
  if (!failure_) failure_ = std::move(fatal_error);
  --background_work_;
  fetch_wanted();
  changed_.notify_all();
}

void Store::rethrow_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

bool Store::in_place(const Extent& extent) const {
  return extent.home() == processors_.compute_tier();
}

Place Store::readable_home(const Extent& extent) {
  if (extent.memory) return Place::of(extent.memory);
  if (extent.source_current) return {Place::Kind::kSource, nullptr, 0, &extent.source};
  return {Place::Kind::kScratch, nullptr, extent.scratch_offset.value_or(0)};
}

Place Store::writable_home(const Extent& extent) {
  if (extent.memory) return Place::of(extent.memory);
  if (!extent.scratch_offset) throw Error("no space was reserved for " + extent.name);
  return {Place::Kind::kScratch, nullptr, *extent.scratch_offset};
}

}  // namespace overspill
