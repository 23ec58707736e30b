#include "store/activation_pieces.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"

namespace overspill {

std::vector<ExtentId> ActivationPieces::take(std::size_t bytes) {
  const std::size_t count = ceil_div(bytes, piece_bytes_);
  std::unique_lock lock(mutex_);
  if (const std::size_t lacking = saturating_sub(count, free_.size()); lacking > 0) {
    lock.unlock();
    grow(lacking);
    lock.lock();
  }
  std::vector<ExtentId> taken;
  while (taken.size() < count) taken.push_back(free_.extract(free_.begin()).value());
  last_used_ = std::max(last_used_.value_or(0), taken.back());
  return taken;
}

void ActivationPieces::grow(std::size_t count) {
  Store::Homes homes;
  for (std::size_t i = 0; i < count; ++i) {
    pieces_.push_back(store_.add("activation", piece_bytes_, true));
    homes.emplace_back(pieces_.back(), Tier::kRam);
    give_back({pieces_.back()});
  }
  store_.occupy(homes);
}

void ActivationPieces::give_back(const std::vector<ExtentId>& pieces) {
  for (const ExtentId id : pieces) store_.discard(id);
  const std::scoped_lock lock(mutex_);
  free_.insert(pieces.begin(), pieces.end());
}

bool ActivationPieces::shrink_if_idle() {
  // Growing again moves state, so a long batch that comes this often keeps its room.
  constexpr std::size_t kPatientPasses = 32;
  if (++passes_ < kPatientPasses) return false;
  passes_ = 0;
  const auto last_used = std::exchange(last_used_, std::nullopt);
  const std::size_t before = pieces_.size();
  if (before == 0 || last_used >= pieces_[before * 3 / 4]) return false;
  const std::scoped_lock lock(mutex_);
  while (!pieces_.empty() && pieces_.back() > last_used && free_.erase(pieces_.back()) > 0) {
    const ExtentId unused = pieces_.back();
    pieces_.pop_back();
    store_.remove(unused);
  }
  return pieces_.size() < before;
}

bool ActivationPieces::expect(std::size_t bytes) {
  if (bytes <= largest_bytes_ + largest_bytes_ / 2) return false;
  largest_bytes_ = bytes;
  return true;
}

}  // namespace overspill
