#include "store/activation_pieces.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"

namespace overspill {

std::size_t ActivationPieces::lacking(std::size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  return saturating_sub(ceil_div(bytes, piece_bytes_), free_.size());
}

std::vector<ExtentId> ActivationPieces::grow_to(std::size_t bytes) {
  std::vector<ExtentId> added(lacking(bytes));
  for (ExtentId& id : added) {
    pieces_.push_back(id = store_.add("activation", piece_bytes_, true));
    give_back({{pieces_.size() - 1, id}});
  }
  return added;
}

std::vector<ActivationPieces::Piece> ActivationPieces::take(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::vector<Piece> taken(ceil_div(bytes, piece_bytes_));
  for (Piece& piece : taken) {
    const std::size_t position = free_.extract(free_.begin()).value();
    piece = {position, pieces_[position]};
    most_used_ = std::max(most_used_, position + 1);
  }
  return taken;
}

void ActivationPieces::give_back(const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) store_.discard(piece.extent);
  const std::scoped_lock lock(mutex_);
  for (const Piece& piece : pieces) free_.insert(piece.position);
}

std::vector<ExtentId> ActivationPieces::shed_idle() {
  // Growing again moves state, so a long batch that comes this often keeps its room.
  constexpr std::size_t kPatientPasses = 32;
  if (++passes_ < kPatientPasses) return {};
  passes_ = 0;
  const std::size_t used = std::exchange(most_used_, 0);
  if (used > pieces_.size() * 3 / 4) return {};
  const std::scoped_lock lock(mutex_);
  std::vector<ExtentId> idle;
  while (pieces_.size() > used && free_.erase(pieces_.size() - 1) > 0) {
    idle.push_back(pieces_.back());
    pieces_.pop_back();
  }
  return idle;
}

std::vector<ExtentId> ActivationPieces::shed_all(std::size_t piece_bytes) {
  const std::scoped_lock lock(mutex_);
  if (free_.size() < pieces_.size()) return {};
  free_.clear();
  piece_bytes_ = piece_bytes;
  largest_bytes_ = most_used_ = 0;
  return std::exchange(pieces_, {});
}

bool ActivationPieces::expect(std::size_t bytes) {
  if (bytes <= largest_bytes_ + largest_bytes_ / 2) return false;
  largest_bytes_ = bytes;
  return true;
}

}  // namespace overspill
