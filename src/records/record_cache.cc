#include "records/record_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "base/bytes.h"
#include "overspill/error.h"
#include "store/stall_meter.h"

namespace overspill {
namespace {

// A use counts half as much after this many passes. Going by the last use alone would miss every
// time once a token needs more records than fit.
constexpr double kHalfLifePasses = 16;
// With this many tokens, nearly every expert is used, whichever are in demand.
constexpr std::size_t kLeastSweepTokens = 128;
// Reading further ahead would not help the disk, and would displace records that are in demand.
constexpr std::size_t kMostAheadBytes = 64 * kMiB;
// What the link carries while Python queues the rest of a layer.
constexpr std::size_t kMostSweepAheadBytes = 256 * kMiB;
constexpr std::size_t kLeastAheadRecords = 8;
// The heat of a record that was never used.
constexpr double kCold = -64;

// Heat is the log of a sum of uses whose weights grow with time, so that none has to be decayed.
double log_of_sum(double a, double b) {
  return std::max(a, b) + std::log2(1 + std::exp2(-std::abs(a - b)));
}

}  // namespace

RecordCache::RecordCache(Processors& processors, std::span<const std::size_t> table_sizes,
                         std::size_t slot_bytes, Allocation near, Allocation far)
    : processors_(processors),
      slot_bytes_(slot_bytes),
      heat_(std::reduce(table_sizes.begin(), table_sizes.end()), kCold),
      near_(std::move(near), slot_bytes, heat_),
      far_(std::move(far), slot_bytes, heat_) {
  std::size_t keys = 0;
  for (const std::size_t size : table_sizes)
    tables_.push_back({std::exchange(keys, keys + size), size});
}

RecordCache::~RecordCache() { clear(); }

void RecordCache::begin(Request request) {
  const bool goes_on =
      is_anticipated_ && request.table == request_.table && request.tokens == request_.tokens;
  if (!goes_on) give_up();
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return !is_promoting_; });
  request_ = std::move(request);
  has_request_ = true;
  is_anticipated_ = false;
  if (!is_sweep()) sweep_slots_.clear();
  const auto unused = static_cast<std::size_t>(std::ranges::count(request_.uses, 0));
  if (!is_sweep() || unused > request_.uses.size() / 4) request_.following.reset();
  note_uses();
  goes_on ? keep_wanted_items() : list_items();
  request_.uses = {};
  // Hits are held from the start, as far as that leaves room for the misses before them.
  std::size_t spare = near_.capacity() - std::max<std::size_t>(1, near_.capacity() / 8);
  for (Item& item : items_) {
    if (spare > 0 && item.state == State::kWaiting && pin_if_present(item)) --spare;
  }
  load_more();
}

void RecordCache::anticipate() {
  request_ = Request(*request_.following);
  is_anticipated_ = true;
  items_.clear();
  started_ = finished_ = 0;
  for (std::size_t i = 0; i < tables_[request_.table].records; ++i) items_.push_back({i});
  load_more();
}

void RecordCache::keep_wanted_items() {
  for (Item& item : items_) {
    item.is_wanted = request_.uses[item.record] > 0;
    if (!item.is_wanted && item.state == State::kWaiting) item.state = State::kGiven;
  }
}

void RecordCache::drop_anticipated() {
  Lock lock(mutex_);
  is_anticipated_ = false;
  started_ = finished_ = items_.size();
  changed_.wait(lock, [this] { return background_work_ == 0; });
  for (const Item& item : items_) {
    if (item.state == State::kReady) near_.unpin(near_.slot_of(key_of(item.record)));
  }
  ahead_ = 0;
}

void RecordCache::await_transfers() {
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return background_work_ == 0; });
}

void RecordCache::list_items() {
  for (std::size_t record = 0; record < request_.uses.size(); ++record) {
    if (request_.uses[record] > 0) items_.push_back({record});
  }
}

void RecordCache::note_uses() {
  const double now = ++tables_[request_.table].passes / kHalfLifePasses;
  // A long prompt counts for no more than the recent past does.
  const double share = std::min(1.0, kHalfLifePasses / static_cast<double>(request_.tokens));
  for (std::size_t record = 0; record < request_.uses.size(); ++record) {
    if (request_.uses[record] <= 0) continue;
    double& heat = heat_[key_of(record)];
    heat = log_of_sum(heat, now + std::log2(request_.uses[record] * share));
  }
}

std::vector<RecordCache::Ready> RecordCache::next() {
  release_given();
  Lock lock(mutex_);
  if (!has_request_) throw Error("the weights were moved while their records were being read");
  has_request_ = !is_anticipated_;
  if (!has_request_) return {};
  std::optional<StallMeter> meter;
  while (!error_) {
    std::vector<Ready> ready = collect();
    // The slots of unwanted records may have let hits in.
    if (ready.empty()) ready = collect();
    has_request_ = !ready.empty() || finished_ < items_.size();
    if (request_.following && finished_ == items_.size()) anticipate();
    if (!ready.empty() || !has_request_) return ready;
    if (!meter) meter.emplace(processors_, request_.stream);
    changed_.wait(lock);
    meter->charge(StallMeter::Reason::kLoad, request_.name);
  }
  const std::exception_ptr error = error_;
  lock.unlock();
  clear();
  std::rethrow_exception(error);
}

std::vector<RecordCache::Ready> RecordCache::collect() {
  std::vector<Ready> ready;
  for (std::size_t i = finished_; i < items_.size(); ++i) {
    Item& item = items_[i];
    if (item.state == State::kReady) {
      item.state = State::kGiven;
      ahead_ -= item.was_missing ? 1 : 0;
      const Shelf::Slot slot = near_.slot_of(key_of(item.record));
      item.is_wanted ? given_.push_back(slot) : near_.unpin(slot);
      if (item.is_wanted) ready.push_back({item.record, near_.data(slot)});
    } else if (item.state != State::kGiven && request_.in_order) {
      break;
    }
  }
  while (finished_ < items_.size() && items_[finished_].state == State::kGiven) ++finished_;
  load_more();
  return ready;
}

void RecordCache::release_given() {
  Lock lock(mutex_);
  if (given_.empty()) return;
  auto slots = std::exchange(given_, {});
  ++background_work_;
  lock.unlock();
  processors_.fence(request_.stream, [this, slots = std::move(slots)](std::exception_ptr error) {
    const Lock relocked(mutex_);
    for (const Shelf::Slot slot : slots) near_.unpin(slot);
    finish_work(std::move(error));
  });
}

void RecordCache::give_up() {
  if (is_anticipated_) drop_anticipated();
  Lock lock(mutex_);
  const bool is_unfinished = finished_ < items_.size() || !given_.empty() || error_;
  lock.unlock();
  if (is_unfinished) return clear();
  lock.lock();
  items_.clear();
  started_ = finished_ = 0;
}

void RecordCache::clear() {
  {
    const Lock lock(mutex_);
    started_ = items_.size();
  }
  release_given();
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return background_work_ == 0; });
  near_.clear();
  far_.clear();
  items_.clear();
  started_ = finished_ = ahead_ = 0;
  error_ = nullptr;
  has_request_ = is_anticipated_ = false;
}

Shelf::Key RecordCache::key_of(std::size_t record) const { return key_of(request_.table, record); }

Shelf::Key RecordCache::key_of(std::size_t table, std::size_t record) const {
  return static_cast<Shelf::Key>(tables_[table].first_key + record);
}

bool RecordCache::pin_if_present(Item& item) {
  const Shelf::Slot slot = near_.slot_of(key_of(item.record));
  if (slot == Shelf::kNone) return false;
  near_.pin(slot);
  item.state = State::kReady;
  return true;
}

std::size_t RecordCache::most_ahead() const {
  const std::size_t usual = std::max(kLeastAheadRecords, kMostAheadBytes / slot_bytes_);
  if (!is_sweep() || processors_.gpu() == nullptr) return usual;
  return std::max(usual, std::min(near_.capacity() / 16, kMostSweepAheadBytes / slot_bytes_));
}

void RecordCache::load_more() {
  const std::size_t most = most_ahead();
  Loads loads;
  for (; started_ < items_.size() && ahead_ < most && !error_; ++started_) {
    Item& item = items_[started_];
    if (item.state != State::kWaiting || pin_if_present(item)) continue;
    const auto slot = is_sweep() ? slot_for_sweep(2 * most) : near_.coldest();
    if (!slot) break;
    take_slot(*slot, item, loads);
  }
  if (loads.from_far.empty() && loads.from_home.empty()) return;
  if (far_.capacity() == 0) return fill(loads);
  // Even with nothing to displace, this waits for earlier records to reach the far shelf.
  ++background_work_;
  processors_.copy_across(Direction::kFromGpu, loads.displaced, request_.name,
                          [this, loads](std::exception_ptr error) {
                            const Lock lock(mutex_);
                            for (const Shelf::Slot slot : loads.displaced_to) far_.unpin(slot);
                            fill(loads);
                            finish_work(std::move(error));
                          });
}

bool RecordCache::is_sweep() const {
  return request_.tokens >= kLeastSweepTokens && !request_.in_order;
}

// A prompt uses most records of each table in turn, so the coldest are those that it needs next.
// What it misses therefore passes through a few slots, and leaves the others as they are.
std::optional<Shelf::Slot> RecordCache::slot_for_sweep(std::size_t most_slots) {
  const auto coldest = near_.coldest();
  if (!coldest) return coldest;
  if (near_.key_in(*coldest) == Shelf::kNone && !has_its_share(most_slots)) return coldest;
  const bool has_enough = sweep_slots_.size() >= most_slots;
  const auto is_free = [this](Shelf::Slot slot) { return !near_.is_pinned(slot); };
  const auto reused = std::ranges::find_if(sweep_slots_, is_free);
  if (has_enough) return reused != sweep_slots_.end() ? std::optional(*reused) : std::nullopt;
  if (std::ranges::count(sweep_slots_, *coldest) == 0) sweep_slots_.push_back(*coldest);
  return coldest;
}

// If the first tables took all the empty slots, the link would idle through their layers in every
// prompt, and hold up the others.
bool RecordCache::has_its_share(std::size_t passing_slots) const {
  if (processors_.gpu() == nullptr || near_.capacity() == heat_.size()) return false;
  const Table& own = tables_[request_.table];
  std::size_t sharing = 0;
  // One that the first prompt did not ask for needs none.
  for (const Table& each : tables_) sharing += each.passes > 0 || own.passes < 2 ? each.records : 0;
  std::size_t held = 0;
  for (std::size_t record = 0; record < own.records; ++record) {
    held += near_.slot_of(key_of(record)) != Shelf::kNone ? 1 : 0;
  }
  return held * sharing >= own.records * saturating_sub(near_.capacity(), passing_slots);
}

void RecordCache::take_slot(Shelf::Slot slot, Item& item, Loads& loads) {
  const Shelf::Key key = key_of(item.record);
  std::byte* data = near_.data(slot);
  if (const Shelf::Slot source = far_.slot_of(key); source != Shelf::kNone) {
    far_.pin(source);
    loads.promoted.push_back({data, far_.data(source), slot_bytes_});
    loads.from_far.push_back({item.record, data});
  } else {
    loads.from_home.push_back({item.record, data});
  }
  const auto refuge = far_.coldest();
  if (refuge && far_.heat_in(*refuge) < near_.heat_in(slot) &&
      (!is_sweep() || far_.key_in(*refuge) == Shelf::kNone)) {
    far_.pin(*refuge);
    far_.assign(*refuge, near_.key_in(slot));
    loads.displaced.push_back({far_.data(*refuge), data, slot_bytes_});
    loads.displaced_to.push_back(*refuge);
  }
  near_.pin(slot);
  near_.assign(slot, key);
  item.state = State::kLoading;
  item.was_missing = true;
  ++ahead_;
}

void RecordCache::fill(const Loads& loads) {
  background_work_ += loads.from_home.size() + loads.from_far.size();
  request_.reader->read(loads.from_home,
                        [this](std::span<const Ready> records, std::exception_ptr error) {
                          const Lock lock(mutex_);
                          arrive(records, std::move(error));
                        });
  if (loads.from_far.empty()) return;
  processors_.copy_across(Direction::kToGpu, loads.promoted, request_.name,
                          [this, records = loads.from_far](std::exception_ptr error) {
                            const Lock lock(mutex_);
                            for (const Ready& each : records) {
                              const Shelf::Slot source = far_.slot_of(key_of(each.record));
                              far_.assign(source, Shelf::kNone);
                              far_.unpin(source);
                            }
                            arrive(records, std::move(error));
                          });
}

void RecordCache::arrive(std::span<const Ready> records, std::exception_ptr error) {
  for (const Ready& each : records) {
    std::ranges::lower_bound(items_, each.record, {}, &Item::record)->state = State::kReady;
  }
  background_work_ -= records.size() - 1;
  finish_work(std::move(error));
}

void RecordCache::finish_work(std::exception_ptr error) {
  if (!error_) error_ = std::move(error);
  --background_work_;
  load_more();
  changed_.notify_all();
}

}  // namespace overspill
