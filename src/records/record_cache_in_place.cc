// Serving records where they lie, for passes in which the host's cores compute too.

#include <algorithm>
#include <functional>
#include <utility>

#include "base/bytes.h"
#include "overspill/error.h"
#include "records/record_cache.h"

namespace overspill {
namespace {

// Of the records that a pass used from RAM, one in this many moves to the GPU. More would still be
// crossing the link when the next pass wants it. Empty slots are worth that.
constexpr std::size_t kUsesPerPromotion = 16;
constexpr std::size_t kUsesPerPromotionToEmpty = 2;
// About what the link carries between two passes.
constexpr std::size_t kMostDisplacingBytes = 64 * kMiB;

}  // namespace

void RecordCache::rest() {
  give_up();
  Lock lock(mutex_);
  sweep_slots_.clear();
  changed_.wait(lock, [this] { return background_work_ == (is_promoting_ ? 1U : 0U); });
}

std::vector<RecordCache::Located> RecordCache::locate(Request request) {
  const Lock lock(mutex_);
  unpin_located();
  request_ = std::move(request);
  note_uses();
  list_items();
  std::vector<Located> located;
  std::vector<std::size_t> missing;
  for (const Item& item : std::exchange(items_, {})) {
    const Shelf::Key key = key_of(item.record);
    if (const Shelf::Slot slot = near_.slot_of(key); slot != Shelf::kNone) {
      near_.pin(located_near_.emplace_back(slot));
      located.push_back({item.record, near_.data(slot), Tier::kGpu});
      continue;
    }
    used_in_ram_.push_back({key, item.record, request_.homes});
    if (request_.homes) {
      located.push_back({item.record, nullptr, Tier::kRam});
    } else if (const Shelf::Slot slot = far_.slot_of(key); slot != Shelf::kNone) {
      far_.pin(located_far_.emplace_back(slot));
      located.push_back({item.record, far_.data(slot), Tier::kRam});
    } else if (read_ahead_ && read_ahead_->key == key) {
      far_.pin(located_far_.emplace_back(read_ahead_->slot));
      read_ahead_->is_wanted = true;
      ++reading_;
    } else {
      missing.push_back(item.record);
    }
  }
  read_into_ram(missing);
  return located;
}

Tier RecordCache::shelf_of(std::size_t table, std::size_t record) {
  const Lock lock(mutex_);
  const Shelf::Key key = key_of(table, record);
  if (near_.slot_of(key) != Shelf::kNone) return Tier::kGpu;
  return far_.slot_of(key) != Shelf::kNone ? Tier::kRam : Tier::kDisk;
}

void RecordCache::read_into_ram(std::span<const std::size_t> records) {
  if (records.empty()) return;
  std::vector<Ready> targets;
  for (const std::size_t record : records) {
    const auto slot = far_.vacate();
    if (!slot) throw Error("there is no room in RAM for the experts of " + request_.name);
    targets.push_back({record, far_.data(located_far_.emplace_back(*slot))});
  }
  reading_ += targets.size();
  request_.reader->read(targets,
                        [this](std::span<const Ready> read, const std::exception_ptr& error) {
                          const Lock lock(mutex_);
                          for (const Ready& each : read)
                            note_arrival(key_of(each.record), each, error, true);
                        });
}

void RecordCache::note_arrival(Shelf::Key key, const Ready& read, const std::exception_ptr& error,
                               bool is_wanted) {
  if (!error) far_.assign_if_absent(far_.slot_at(read.slot), key);
  if (is_wanted) {
    if (!error) arrived_.push_back({read.record, read.slot, Tier::kRam});
    if (!read_error_) read_error_ = error;
    --reading_;
  }
  changed_.notify_all();
}

void RecordCache::read_ahead(const Request& request, std::size_t record) {
  const Lock lock(mutex_);
  const auto used = located_near_.size() + located_far_.size();
  if (read_ahead_ || 2 * used >= most_located()) return;
  const auto slot = far_.vacate();
  if (!slot) return;
  const Shelf::Key key = key_of(request.table, record);
  read_ahead_ = {key, *slot};
  request.reader->read(
      {{record, far_.data(*slot)}},
      [this, key, slot = *slot](std::span<const Ready> read, const std::exception_ptr& error) {
        const Lock lock(mutex_);
        note_arrival(key, read.front(), error, read_ahead_ && read_ahead_->is_wanted);
        read_ahead_.reset();
        far_.unpin(slot);
      });
}

void RecordCache::await_read_ahead() {
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return !read_ahead_; });
}

std::optional<RecordCache::Vacancy> RecordCache::vacate_for(std::size_t table,
                                                            std::span<const std::size_t> records) {
  const Lock lock(mutex_);
  const auto slot = records.empty() || is_promoting_ ? std::nullopt : near_.vacate();
  if (!slot) return std::nullopt;
  const auto heat = [&](std::size_t record) { return heat_[key_of(table, record)]; };
  return Vacancy{table, std::ranges::max(records, {}, heat), near_.data(*slot)};
}

void RecordCache::fill_vacancy(const Vacancy& vacancy, bool has_arrived) {
  const Lock lock(mutex_);
  const Shelf::Key key = key_of(vacancy.table, vacancy.record);
  // The GPU may be about to use it.
  const Shelf::Slot slot = located_near_.emplace_back(near_.slot_at(vacancy.slot));
  if (has_arrived) near_.assign_if_absent(slot, key);
  ++filled_vacancies_;
}

std::vector<RecordCache::Located> RecordCache::await_reads() {
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return reading_ == 0 || (!arrived_.empty() && !read_error_); });
  auto arrived = std::exchange(arrived_, {});
  if (read_error_) std::rethrow_exception(std::exchange(read_error_, nullptr));
  return arrived;
}

void RecordCache::unpin_located() {
  for (const Shelf::Slot slot : std::exchange(located_near_, {})) near_.unpin(slot);
  for (const Shelf::Slot slot : std::exchange(located_far_, {})) far_.unpin(slot);
}

void RecordCache::promote() {
  const Lock lock(mutex_);
  unpin_located();
  auto used = std::exchange(used_in_ram_, {});
  // Records that filled vacancies count as promoted, unless there are empty slots left to fill.
  const bool has_promoted = std::exchange(filled_vacancies_, 0) * kUsesPerPromotion >= used.size();
  const auto coldest = near_.coldest();
  const bool has_empty_slot = coldest && near_.key_in(*coldest) == Shelf::kNone;
  if (is_promoting_ || (has_promoted && !has_empty_slot)) return;
  std::ranges::sort(used, std::greater(),
                    [this](const UsedInRam& each) { return std::pair(heat_[each.key], each.key); });
  const auto repeats = std::ranges::unique(used, {}, &UsedInRam::key);
  used.erase(repeats.begin(), repeats.end());
  Promotions promotions;
  for (const UsedInRam& each : used) {
    const auto slot = near_.coldest();
    if (!slot || near_.heat_in(*slot) >= heat_[each.key]) break;
    const bool is_empty = near_.key_in(*slot) == Shelf::kNone;
    const std::size_t count = promotions.moves.size();
    if (count * (is_empty ? kUsesPerPromotionToEmpty : kUsesPerPromotion) >= used.size()) break;
    if (!is_empty && count * slot_bytes_ >= kMostDisplacingBytes) break;
    // Each takes up to two slots in RAM from the next pass.
    if (!each.homes && count >= far_.capacity() / 4) break;
    plan_promotion(each, *slot, promotions);
  }
  if (promotions.moves.empty()) return;
  is_promoting_ = true;
  ++background_work_;
  const auto copy_up = [this, copies = promotions.up](Done next) {
    processors_.copy_across(Direction::kToGpu, copies, "experts", std::move(next));
  };
  const Done finish = [this, moves = promotions.moves](const std::exception_ptr& error) {
    finish_promotions(moves, error == nullptr);
  };
  // The driver takes long over each copy, and may keep a call waiting until the GPU is idle.
  processors_.workers().submit([this, copies = promotions.down, next = then(copy_up, finish)] {
    processors_.copy_across(Direction::kFromGpu, copies, "experts", next);
  });
}

// Both slots that it fills are empty and pinned until the copies have finished.
void RecordCache::plan_promotion(const UsedInRam& used, Shelf::Slot slot, Promotions& promotions) {
  Promotion move{used.key, far_.slot_of(used.key), slot, near_.key_in(slot)};
  if (near_.slot_of(used.key) != Shelf::kNone || (!used.homes && move.from == Shelf::kNone)) return;
  std::byte* data = near_.data(slot);
  if (used.homes) {
    for (const HomeInRam& part : *used.homes) {
      promotions.up.push_back({data + part.offset_in_slot, part.of(used.record), part.bytes});
    }
  } else {
    far_.pin(move.from);
    promotions.up.push_back({data, far_.data(move.from), slot_bytes_});
  }
  if (const auto refuge = far_.coldest(); refuge && far_.heat_in(*refuge) < near_.heat_in(slot)) {
    move.refuge = *refuge;
    far_.pin(*refuge);
    far_.assign(*refuge, Shelf::kNone);
    promotions.down.push_back({far_.data(*refuge), data, slot_bytes_});
  }
  near_.pin(slot);
  near_.assign(slot, Shelf::kNone);
  promotions.moves.push_back(move);
}

// A failure loses nothing but what the slots held, and a GPU that has failed fails its next call.
void RecordCache::finish_promotions(std::span<const Promotion> moves, bool succeeded) {
  const Lock lock(mutex_);
  for (const Promotion& move : moves) {
    if (succeeded) near_.assign_if_absent(move.to, move.key);
    near_.unpin(move.to);
    if (move.from != Shelf::kNone) {
      if (succeeded) far_.assign(move.from, Shelf::kNone);
      far_.unpin(move.from);
    }
    if (move.refuge == Shelf::kNone) continue;
    if (succeeded) far_.assign_if_absent(move.refuge, move.displaced);
    far_.unpin(move.refuge);
  }
  is_promoting_ = false;
  --background_work_;
  changed_.notify_all();
}

}  // namespace overspill
