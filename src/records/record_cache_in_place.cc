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
      located.push_back({item.record, near_.data(slot), Tier::kGpu});
      continue;
    }
    used_in_ram_.push_back({key, item.record, request_.homes});
    if (request_.homes) {
      located.push_back({item.record, nullptr, Tier::kRam});
    } else if (const Shelf::Slot slot = far_.slot_of(key); slot != Shelf::kNone) {
      far_.pin(located_.emplace_back(slot));
      located.push_back({item.record, far_.data(slot), Tier::kRam});
    } else {
      missing.push_back(item.record);
    }
  }
  read_into_ram(missing);
  return located;
}

bool RecordCache::is_on_gpu(std::size_t table, std::size_t record) {
  const Lock lock(mutex_);
  return near_.slot_of(static_cast<Shelf::Key>(tables_[table].first_key + record)) != Shelf::kNone;
}

void RecordCache::read_into_ram(std::span<const std::size_t> records) {
  if (records.empty()) return;
  std::vector<Ready> targets;
  for (const std::size_t record : records) {
    const auto slot = far_.coldest();
    if (!slot) throw Error("there is no room in RAM for the experts of " + request_.name);
    far_.pin(located_.emplace_back(*slot));
    far_.assign(*slot, Shelf::kNone);
    targets.push_back({record, far_.data(*slot)});
  }
  reading_ += targets.size();
  request_.reader->read(targets, [this](std::span<const Ready> read, std::exception_ptr error) {
    const Lock lock(mutex_);
    for (const Ready& each : error ? std::span<const Ready>() : read) {
      // It may have come from the GPU meanwhile.
      const Shelf::Key key = key_of(each.record);
      if (far_.slot_of(key) == Shelf::kNone) far_.assign(far_.slot_at(each.slot), key);
      arrived_.push_back({each.record, each.slot, Tier::kRam});
    }
    if (!read_error_) read_error_ = std::move(error);
    reading_ -= read.size();
    changed_.notify_all();
  });
}

std::vector<RecordCache::Located> RecordCache::await_reads() {
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return reading_ == 0 || (!arrived_.empty() && !read_error_); });
  auto arrived = std::exchange(arrived_, {});
  if (read_error_) std::rethrow_exception(std::exchange(read_error_, nullptr));
  return arrived;
}

void RecordCache::unpin_located() {
  for (const Shelf::Slot slot : std::exchange(located_, {})) far_.unpin(slot);
}

void RecordCache::promote() {
  const Lock lock(mutex_);
  unpin_located();
  auto used = std::exchange(used_in_ram_, {});
  if (is_promoting_ || used.empty()) return;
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
    if (succeeded) near_.assign(move.to, move.key);
    near_.unpin(move.to);
    if (move.from != Shelf::kNone) {
      if (succeeded) far_.assign(move.from, Shelf::kNone);
      far_.unpin(move.from);
    }
    if (move.refuge == Shelf::kNone) continue;
    if (succeeded && far_.slot_of(move.displaced) == Shelf::kNone) {
      far_.assign(move.refuge, move.displaced);
    }
    far_.unpin(move.refuge);
  }
  is_promoting_ = false;
  --background_work_;
  changed_.notify_all();
}

}  // namespace overspill
