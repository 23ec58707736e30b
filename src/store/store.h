#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "memory/window.h"
#include "store/extent.h"
#include "store/mover.h"
#include "store/stall_meter.h"

namespace overspill {

// The one owner of residency: where each extent lives, and which have a copy where compute runs.
//
// Compute leases an extent, and uses it in place if its home is on the compute tier and in a slot
// of the window otherwise. Background work reserves an extent, and reaches it wherever it is.
//
// It is thread-safe, except that nothing else may lease or reserve while homes or the window
// change. A failed load is thrown to whoever asks for that extent, and can be tried again. Any
// other background failure has lost data, and is thrown by every later wait.
class Store {
 public:
  Store(Processors& processors, Allocator& allocator, Scratch& scratch, Mover& mover);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  // Its home starts on disk. Without a source it starts undefined.
  ExtentId add(std::string name, std::size_t bytes, bool crosses_link, Source source = {});

  // ---- Leases (store.cc)

  // Blocks until the distinct extents `ids` are resident together, then leases them and returns
  // their addresses. `upcoming` is what to fetch next, soonest first. Throws BudgetError if other
  // leases leave no room. Threads that must wait are served one at a time.
  std::vector<std::byte*> acquire(std::span<const ExtentId> ids, bool write, Stream stream,
                                  std::span<const ExtentId> upcoming);
  // Ends one lease once the work now on `stream` has finished, and sends any changes home.
  void release(ExtentId id, bool write, Stream stream);
  // The same for readers' leases, with one fence for all. With no stream, they end at once.
  void release_together(std::vector<ExtentId> ids, std::optional<Stream> stream);
  void prefetch(std::span<const ExtentId> upcoming);
  // Makes it undefined, so that it is neither loaded nor saved until it is next written.
  void discard(ExtentId id);
  // Says that it will probably be discarded, so that it is not fetched ahead until next written.
  void mark_spent(ExtentId id);
  [[nodiscard]] bool leased(ExtentId id) const;
  // Leases it for reading if its slot has its values already. Otherwise returns null.
  const std::byte* acquire_if_loaded(ExtentId id);
  // Whether a slot is leased, which keeps the window as it is.
  [[nodiscard]] bool window_in_use() const;
  // Blocks until nothing is reserved or in transit.
  void drain();

  // ---- Reservations (store_reservations.cc)

  struct Route {
    Place from;
    Place to;  // Where changes go. Unset if it was not opened for writing.
  };

  // Holds off new leases until `close`. Blocks while an earlier reservation stands.
  void reserve(ExtentId id);
  // Blocks until the reserved extent is at rest, and says where it is.
  Route open(ExtentId id, bool write);
  // Ends the reservation. `written` means that all of `Route::to` now holds the contents.
  void close(ExtentId id, bool written);
  // Blocks until none of these is reserved.
  void await_reservations(std::span<const ExtentId> ids);
  // The same, and until their changes are home, apart from those whose writer keeps its lease.
  void await_changes(std::span<const ExtentId> ids);
  void fail(std::exception_ptr error);
  [[nodiscard]] bool has_failed() const;
  // Whether any extent is reserved.
  [[nodiscard]] bool is_updating() const;

  // Blocks until these are at rest, and keeps them from being fetched ahead while the result lives.
  // Nothing may lease them meanwhile.
  std::shared_ptr<void> withhold(const std::vector<ExtentId>& ids);

  // The extent's page-aligned home, if that is in RAM and compute has no other copy in use, or
  // null. It may be read while nothing changes or moves the extent, and with `write` filled only
  // while it is withheld.
  std::byte* home_in_ram(ExtentId id, bool write);

  // Its home, if that is in RAM and no change is on its way there, or null.
  [[nodiscard]] const std::byte* current_home_in_ram(ExtentId id) const;

  // Blocking copies out of and into an extent. `offset` is a multiple of the page size. The first
  // write to an extent with a source leaves the rest of it undefined.
  void read(ExtentId id, std::size_t offset, std::size_t bytes, Place to);
  void write(ExtentId id, std::size_t offset, std::size_t bytes, Place from);
  // Copies the runs of `bytes` that start at any `offsets` to `to`, end to end, and blocks.
  void gather(ExtentId id, std::span<const std::size_t> offsets, std::size_t bytes, Place to);
  // Where an extent that has no slot can be read, until it is next written or moved.
  [[nodiscard]] Place place_of_home(ExtentId id) const;

  // ---- Homes (store_homes.cc)

  using Homes = std::vector<std::pair<ExtentId, Tier>>;

  // Empties the window, and moves extents out of memory that `homes` does not give them. Leased
  // extents stay where they are, here and below.
  void vacate(const Homes& homes);
  // After `vacate`. Keeps the old window, and returns false, if any slot of it is leased.
  bool resize_window(std::size_t bytes);
  // From now on, extents of `least_bytes` or more may take slots that are not aligned, and a page
  // larger. Results can depend on alignment, so training never asks for this.
  void skew_slots_from(std::size_t least_bytes);
  // Moves extents from disk into the memory that `homes` gives them, as far as there is room.
  void occupy(const Homes& homes);

  // Makes sure that writing the extent will find room on disk. Throws StorageError.
  void reserve_space(ExtentId id);
  // Frees extents that nothing will ask for again, once their transfers have ended. One that is
  // still leased is freed by a later call, or by `vacate`. Their ids are given out again.
  void remove(std::span<const ExtentId> ids);

  [[nodiscard]] Tier home(ExtentId id) const;
  [[nodiscard]] std::size_t bytes(ExtentId id) const;
  [[nodiscard]] bool matches_source(ExtentId id) const;
  // Whether compute needs a slot to use it.
  [[nodiscard]] bool streamed(ExtentId id) const { return home(id) != processors_.compute_tier(); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // All of these expect the lock to be held.
  [[nodiscard]] bool in_place(const Extent& extent) const;
  [[nodiscard]] static Place readable_home(const Extent& extent);
  // After `reserve_space`.
  [[nodiscard]] static Place writable_home(const Extent& extent);
  // These two give the lock up while the file grows.
  void reserve_space(Lock& lock, Extent& extent);
  Place scratch_place(Lock& lock, Extent& extent);
  void release_scratch(Extent& extent);
  void want(std::span<const ExtentId> upcoming);
  void wait_in_line(Lock& lock, std::span<const ExtentId> ids, bool write, Stream stream,
                    std::span<const ExtentId> upcoming);
  void wait_for_demand(Lock& lock, bool write, Stream stream, std::span<const ExtentId> surprises);
  [[nodiscard]] std::optional<StallMeter::Reason> obstacle(const Extent& extent, bool write) const;
  void fetch_wanted();
  bool find_slot(ExtentId id);
  void drop_slot(Extent& extent);
  void drop_idle_slots();
  void start_load(Extent& extent);
  void start_save_if_due(Extent& extent);
  void finish_background_work(std::exception_ptr fatal_error);
  void rethrow_failure() const;
  [[noreturn]] void throw_no_room() const;

  // These take the lock themselves.
  [[nodiscard]] const std::string& name_of(ExtentId id) const;
  // Skips, without error, the moves that find no room.
  void move_homes(const Homes& moves);

  Processors& processors_;
  Allocator& allocator_;
  Scratch& scratch_;
  Mover& mover_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Extent> extents_;
  Window window_;
  std::vector<ExtentId> wanted_;  // By rank: first the demand being waited for, then the forecast.
  std::span<const ExtentId> demand_;
  std::vector<ExtentId> removed_;  // But still leased.
  std::vector<ExtentId> free_ids_;
  std::size_t least_skewed_bytes_ = SIZE_MAX;
  std::size_t background_work_ = 0;  // Loads, saves, releases and reservations.
  std::exception_ptr failure_;
};

}  // namespace overspill
