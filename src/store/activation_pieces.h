#pragma once

#include <cstddef>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "store/store.h"

namespace overspill {

// Equal extents that hold offloaded activations. Each pass gets the same ones in the same order, so
// they keep their homes and the forecast can learn them. `give_back` is thread-safe; the rest is
// for the one thread that may change the store's homes.
class ActivationPieces {
 public:
  ActivationPieces(Store& store, std::size_t piece_bytes)
      : store_(store), piece_bytes_(piece_bytes) {}

  // Pieces for `bytes`. New ones get RAM if the budget has any to spare. Throws StorageError.
  std::vector<ExtentId> take(std::size_t bytes);
  void give_back(const std::vector<ExtentId>& pieces);

  // Returns true if this is much larger than any before, so that the window should be planned anew.
  bool expect(std::size_t bytes);

  // Call it after each backward pass. Returns true if it freed pieces that had long been unused.
  bool shrink_if_idle();

  [[nodiscard]] const std::vector<ExtentId>& pieces() const { return pieces_; }
  [[nodiscard]] std::size_t piece_bytes() const { return piece_bytes_; }
  [[nodiscard]] std::size_t largest_bytes() const { return largest_bytes_; }

 private:
  void grow(std::size_t count);

  Store& store_;
  std::size_t piece_bytes_;
  std::size_t largest_bytes_ = 0;
  std::vector<ExtentId> pieces_;
  std::size_t passes_ = 0;
  std::optional<ExtentId> last_used_;  // The highest piece taken in those passes.
  std::mutex mutex_;
  std::set<ExtentId> free_;
};

}  // namespace overspill
