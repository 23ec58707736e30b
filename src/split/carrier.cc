#include "split/carrier.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

namespace overspill {
namespace {

// For the driver to take the copy, on top of twice the link's time.
constexpr double kGraceSeconds = 300e-6;
// After a copy that came late. A GPU may put each in line behind the kernels that wait for it.
constexpr std::size_t kSkippedTurns = 8;

}  // namespace

Carrier::Carrier(Processors& processors, Crew& crew)
    : processors_(processors), gpu_(*processors.gpu()), mailbox_(gpu_.mailbox()), crew_(crew) {}

std::optional<std::size_t> Carrier::start(RecordCache& cache, const RecordCache::Request& request,
                                          std::span<const std::size_t> experts,
                                          const Balance& balance) {
  deliver();
  if (vacancy_ || crew_.size() < 2 || crew_.has_errand() || is_refused_) return std::nullopt;
  if (turns_to_skip_ > 0) {
    --turns_to_skip_;
    return std::nullopt;
  }
  const auto is_pinned = [&](std::size_t expert) {
    return std::ranges::all_of(*request.homes, [&](const RecordCache::HomeInRam& part) {
      return gpu_.reach(part.of(expert), part.bytes) != nullptr;
    });
  };
  if (!std::ranges::all_of(experts, is_pinned)) return std::nullopt;
  vacancy_ = cache.vacate_for(request.table, experts);
  if (!vacancy_) return std::nullopt;

  std::vector<Copy> copies;
  bytes_ = 0;
  for (const RecordCache::HomeInRam& part : *request.homes) {
    copies.push_back({vacancy_->slot + part.offset_in_slot, part.of(vacancy_->record), part.bytes});
    bytes_ += part.bytes;
  }
  cache_ = &cache;
  started_ = now_seconds();
  deadline_ = started_ + 2 * balance.link_seconds(bytes_) + kGraceSeconds;
  crew_.delegate([this, copies = std::move(copies), number = ++number_] {
    is_refused_ = capture_error([&] { gpu_.carry(copies, number); }) != nullptr;
  });
  return vacancy_->record;
}

const RecordCache::Vacancy* Carrier::expected() const {
  return vacancy_ && now_seconds() < deadline_ ? &*vacancy_ : nullptr;
}

bool Carrier::deliver() {
  if (!vacancy_ || std::atomic_ref(mailbox_.carried).load(std::memory_order_acquire) != number_) {
    return false;
  }
  const double seconds = std::min(now_seconds(), deadline_) - started_;
  processors_.recorder().add_work(Lane::kToDevice, bytes_, seconds);
  cache_->fill_vacancy(*vacancy_, true);
  vacancy_.reset();
  return true;
}

double Carrier::seconds_left() const {
  return std::max(started_ + static_cast<double>(bytes_) * cost_.seconds() - now_seconds(), 0.0);
}

void Carrier::note_wait(bool has_arrived) {
  cost_.learn(bytes_, now_seconds() - started_);
  if (!has_arrived) turns_to_skip_ = kSkippedTurns;
}

void Carrier::finish() {
  for (Spin spin; crew_.has_errand();) spin.pause_or_sleep();
  if (!vacancy_) return;
  capture_error([this] { gpu_.await_carried(); });  // A GPU that has failed fails its next call.
  if (const auto vacancy = deliver() ? std::nullopt : std::exchange(vacancy_, std::nullopt)) {
    cache_->fill_vacancy(*vacancy, false);
  }
}

}  // namespace overspill
