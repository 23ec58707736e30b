#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>

#include "base/done.h"
#include "io/backend.h"

namespace overspill {

// Most urgent first.
enum class Priority : std::uint8_t { kDemand, kPrefetch, kWriteBack };
inline constexpr std::size_t kPriorityCount = 3;

// The address, offset and length must be multiples of kPageBytes.
struct DiskRequest {
  const File* file = nullptr;
  bool is_write = false;
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::uint64_t offset = 0;
  // How much of the end is padding, which a read may find to lie past the end of the file.
  std::size_t optional_bytes = 0;
};

// Splits requests, keeps the disk's queue full in order of priority, and finishes short transfers.
// Thread-safe. Requests must have finished before it is destroyed.
class DiskQueue {
 public:
  explicit DiskQueue(std::unique_ptr<IoBackend> backend);

  // `done` is called from another thread. After an error the target range holds anything.
  void submit(const DiskRequest& request, Priority priority, Done done);

  [[nodiscard]] const char* backend_name() const { return backend_->name(); }

 private:
  struct Piece {
    DiskRequest request;
    Done done;
    std::size_t moved_bytes = 0;
  };

  void fill();
  void issue(Piece piece);
  void on_result(Piece piece, std::int64_t result);

  std::mutex mutex_;
  std::array<std::deque<Piece>, kPriorityCount> waiting_;
  std::size_t places_taken_ = 0;        // By the pieces in flight.
  std::unique_ptr<IoBackend> backend_;  // Last, so that its threads end first.
};

}  // namespace overspill
