#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <utility>

#include "base/bytes.h"
#include "base/done.h"

namespace overspill {

// Lets the disk and RAM feed the GPU at the same time. The link takes copies in order, so a staging
// buffer that waited behind a large one would leave the disk idle. While the disk is in use, large
// copies are therefore queued here, and sent a few pieces at a time. Thread-safe.
class LinkPacer {
 public:
  static constexpr std::size_t kPieceBytes = 32 * kMiB;
  static constexpr std::size_t kPiecesInFlight = 3;
  // The disk counts as in use until the link has carried this much more.
  static constexpr std::size_t kPacedBytes = 256 * kPieceBytes;

  using Send = std::function<void(std::byte* to, const std::byte* from, std::size_t bytes, Done)>;
  explicit LinkPacer(Send send) : send_(std::move(send)) {}

  void note_read_for_gpu();
  // The reads so far, such as those of loading, do not show that more will come.
  void forget_reads();
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, Done done);

 private:
  struct Piece {
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;
    Done done;
  };

  void send_more(std::size_t finished);

  Send send_;
  std::mutex mutex_;
  std::deque<Piece> waiting_;
  std::size_t in_flight_ = 0;
  std::size_t paced_bytes_left_ = 0;
};

}  // namespace overspill
