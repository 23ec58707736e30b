#include "kv/pages.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "overspill/error.h"

namespace overspill {
namespace {

constexpr std::size_t kMostSlabBytes = 128 * kMiB;

}  // namespace

KvPages::KvPages(Machinery machinery, std::vector<std::size_t> row_bytes, bool is_attended_to)
    : machinery_(machinery), row_bytes_(std::move(row_bytes)), offsets_{0} {
  if (row_bytes_.empty() || std::ranges::count(row_bytes_, 0) > 0) {
    throw Error("a KV cache needs one or more layers, none with empty rows");
  }
  for (const std::size_t bytes : row_bytes_) {
    offsets_.push_back(offsets_.back() + padded(kTokensPerPage * bytes));
  }
  tenant_ =
      &machinery_.room.admit({{}, is_attended_to, [this](std::size_t bytes) { shrink_to(bytes); }});
}

KvPages::~KvPages() {
  machinery_.room.dismiss(*tenant_);
  for (const Page& page : pages_) {
    if (page.scratch_offset) machinery_.scratch.release(*page.scratch_offset, page_bytes());
  }
}

KvPageId KvPages::add() {
  if (free_ids_.empty()) {
    free_ids_.push_back(static_cast<KvPageId>(pages_.size()));
    pages_.emplace_back();
  }
  const KvPageId id = free_ids_.back();
  free_ids_.pop_back();
  use(id);
  return id;
}

void KvPages::use(KvPageId id) { in_use_ += pages_[id].users++ == 0 ? 1 : 0; }

void KvPages::release(KvPageId id) {
  in_use_ -= --pages_[id].users == 0 ? 1 : 0;
  pages_[id].last_use = ++clock_;
  free_if_unowned(id);
}

void KvPages::keep(KvPageId id) { ++pages_[id].keepers; }

void KvPages::stop_keeping(KvPageId id) {
  --pages_[id].keepers;
  free_if_unowned(id);
}

bool KvPages::is_shared(KvPageId id) const { return pages_[id].users + pages_[id].keepers > 1; }

void KvPages::free_if_unowned(KvPageId id) {
  if (pages_[id].users > 0 || pages_[id].keepers > 0) return;
  const Page page = std::exchange(pages_[id], {});
  if (page.frame != nullptr) free_frames_.push_back(page.frame);
  if (page.scratch_offset) {
    machinery_.scratch.release(*page.scratch_offset, page_bytes());
    --on_disk_;
  }
  free_ids_.push_back(id);
}

void KvPages::tell_room(std::size_t coming) {
  machinery_.room.update(*tenant_, [&](KvRoom::Use& use) {
    use.wanted_page_bytes = (in_use_ + coming) * page_bytes();
    use.slab_bytes = slab_bytes_;
    use.ram_bytes = slab_bytes_ - free_frames_.size() * page_bytes();
    use.disk_bytes = on_disk_ * page_bytes();
  });
}

void KvPages::settle(std::vector<Need> needs) {
  for (const Need& need : needs) pages_[need.id].is_partial = need.stays_partial;
  std::erase_if(needs, [this](const Need& need) { return pages_[need.id].frame != nullptr; });
  // Partial pages first, then new ones, which would otherwise have to be written.
  const auto rank = [this](const Need& need) {
    return std::tuple(!need.stays_partial, pages_[need.id].scratch_offset.has_value(), need.id);
  };
  std::ranges::sort(needs, {}, rank);
  const auto repeats = std::ranges::unique(needs, {}, &Need::id);
  needs.erase(repeats.begin(), repeats.end());

  grow_to(needs.size());
  evict(saturating_sub(needs.size(), free_frames_.size()),
        [](const Page& page) { return page.users == 0; });
  const std::size_t partial = std::ranges::count(needs, true, &Need::stays_partial);
  evict(saturating_sub(partial, free_frames_.size()),
        [](const Page& page) { return !page.is_partial; });

  std::vector<KvPageId> to_ram;
  for (const Need& need : needs) {
    Page& page = pages_[need.id];
    if (to_ram.size() < free_frames_.size()) {
      to_ram.push_back(need.id);
    } else if (!page.scratch_offset) {
      page.scratch_offset = machinery_.scratch.allocate(page_bytes());
      ++on_disk_;
    }
  }
  move_to_ram(to_ram);
  tell_room();
}

void KvPages::grow_to(std::size_t free_frames) {
  const std::size_t room = machinery_.room.room_for_slabs(*tenant_);
  while (free_frames_.size() < free_frames && slab_bytes_ + page_bytes() <= room) {
    const std::size_t ample = std::min({std::max(slab_bytes_ / 4, kMiB), kMostSlabBytes, room / 8});
    const std::size_t frames =
        std::clamp<std::size_t>(ample / page_bytes(), 1, (room - slab_bytes_) / page_bytes());
    Allocation slab = machinery_.allocator.try_allocate(Tier::kRam, frames * page_bytes(), false);
    if (!slab) return;
    for (std::size_t i = frames; i-- > 0;) free_frames_.push_back(slab.data() + i * page_bytes());
    slab_bytes_ += slab.bytes();
    slabs_.push_back(std::move(slab));
  }
}

void KvPages::shrink_to(std::size_t slab_bytes) {
  while (slab_bytes_ > slab_bytes) {
    const Allocation& slab = slabs_.back();
    const auto is_inside = [&](const std::byte* frame) {
      return std::greater_equal()(frame, slab.data()) &&
             std::less()(frame, slab.data() + slab.bytes());
    };
    evict(SIZE_MAX, [&](const Page& page) { return is_inside(page.frame); });
    std::erase_if(free_frames_, is_inside);
    slab_bytes_ -= slab.bytes();
    slabs_.pop_back();
    tell_room();
  }
}

void KvPages::evict(std::size_t count, const std::function<bool(const Page&)>& may_go) {
  if (count == 0) return;
  std::vector<KvPageId> ids;
  for (KvPageId id = 0; id < pages_.size(); ++id) {
    if (pages_[id].frame != nullptr && may_go(pages_[id])) ids.push_back(id);
  }
  std::ranges::sort(ids, {}, [this](KvPageId id) { return std::pair(pages_[id].last_use, id); });
  ids.resize(std::min(count, ids.size()));
  move_to_disk(ids);
}

// Here and below, homes change only after the copies, so that a failure loses nothing.
void KvPages::move_to_disk(std::span<const KvPageId> ids) {
  std::vector<std::uint64_t> offsets;
  try {
    Waiter copies;
    for (const KvPageId id : ids) {
      offsets.push_back(machinery_.scratch.allocate(page_bytes()));
      const Place to{Place::Kind::kScratch, nullptr, offsets.back()};
      machinery_.mover.copy(transfer(place_of(pages_[id]), to, page_bytes()), copies.add());
    }
    copies.wait();
  } catch (...) {
    for (const std::uint64_t offset : offsets) machinery_.scratch.release(offset, page_bytes());
    throw;
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    free_frames_.push_back(std::exchange(pages_[ids[i]].frame, nullptr));
    pages_[ids[i]].scratch_offset = offsets[i];
  }
  on_disk_ += ids.size();
}

void KvPages::move_to_ram(std::span<const KvPageId> ids) {
  Waiter copies;
  auto frame = free_frames_.rbegin();
  for (const KvPageId id : ids) {
    const Place to{Place::Kind::kAligned, *frame++};
    if (!pages_[id].scratch_offset) continue;
    machinery_.mover.copy(transfer(place_of(pages_[id]), to, page_bytes()), copies.add());
  }
  copies.wait();
  for (const KvPageId id : ids) {
    pages_[id].frame = free_frames_.back();
    free_frames_.pop_back();
    if (const auto offset = std::exchange(pages_[id].scratch_offset, {})) {
      machinery_.scratch.release(*offset, page_bytes());
      --on_disk_;
    }
  }
}

void KvPages::copy(KvPageId from, KvPageId to) {
  Waiter waiter;
  machinery_.mover.copy(transfer(place_of(pages_[from]), place_of(pages_[to]), page_bytes()),
                        waiter.add());
  waiter.wait();
}

Place KvPages::place_of(const Page& page) {
  if (page.scratch_offset) return {Place::Kind::kScratch, nullptr, *page.scratch_offset};
  return {Place::Kind::kAligned, page.frame};
}

Transfer KvPages::transfer(Place from, Place to, std::size_t bytes) {
  return {from, to, bytes, Priority::kDemand, "KV cache"};
}

}  // namespace overspill
