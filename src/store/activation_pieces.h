#pragma once

#include <cstddef>
#include <mutex>
#include <set>
#include <vector>

#include "store/store.h"

namespace overspill {

// Equal extents that hold offloaded activations. Each pass gets the same ones in the same order, so
// they keep their homes and the forecast can learn them. `give_back` is thread-safe; the rest is
// for one thread at a time.
class ActivationPieces {
 public:
  struct Piece {
    std::size_t position = 0;
    ExtentId extent = 0;
  };

  explicit ActivationPieces(Store& store) : store_(store) {}

  [[nodiscard]] bool has_room_for(std::size_t bytes) const { return lacking(bytes) == 0; }
  // Adds pieces until it has, and returns them. They have no home yet.
  std::vector<ExtentId> grow_to(std::size_t bytes);
  // It must have the room.
  std::vector<Piece> take(std::size_t bytes);
  void give_back(const std::vector<Piece>& pieces);

  // Returns true if this is much larger than any before, so that the window should be planned anew.
  bool expect(std::size_t bytes);

  // These two return extents for the caller to remove. Call the first after each backward pass: it
  // lets go of pieces that have long been unused.
  std::vector<ExtentId> shed_idle();
  // Starts afresh with pieces of another size, unless any is in use.
  std::vector<ExtentId> shed_all(std::size_t piece_bytes);

  [[nodiscard]] const std::vector<ExtentId>& pieces() const { return pieces_; }
  [[nodiscard]] std::size_t piece_bytes() const { return piece_bytes_; }
  [[nodiscard]] std::size_t largest_bytes() const { return largest_bytes_; }

 private:
  [[nodiscard]] std::size_t lacking(std::size_t bytes) const;

  Store& store_;
  std::size_t piece_bytes_ = 0;
  std::size_t largest_bytes_ = 0;
  std::vector<ExtentId> pieces_;
  std::size_t passes_ = 0;
  std::size_t most_used_ = 0;  // No piece from this position on was taken in those passes.
  mutable std::mutex mutex_;
  std::set<std::size_t> free_;  // By position.
};

}  // namespace overspill
