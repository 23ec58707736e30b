#include "io/disk_queue.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/bytes.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr std::size_t kPieceBytes = kMiB;
constexpr std::size_t kSmallReadBytes = 64 * kKiB;

std::size_t places_for(const DiskRequest& request) {
  const bool is_small_read = !request.is_write && request.bytes <= kSmallReadBytes;
  return is_small_read ? 1 : kQueueDepth / kBulkQueueDepth;
}

// Throws unless the piece's last `result` completed it.
void check_outcome(const DiskRequest& request, std::int64_t result, bool complete) {
  const char* action = request.is_write ? "write" : "read";
  if (result < 0) request.file->fail(action, static_cast<int>(-result));
  if (!complete && request.is_write) request.file->fail(action, ENOSPC);
  if (!complete) {
    throw FormatError(request.file->label() + " ends before byte " +
                      std::to_string(request.offset + request.bytes - request.optional_bytes) +
                      ". It was cut short while in use; restore it.");
  }
  request.file->check_unchanged();
  if (request.file->direct()) return;
  const int code = request.file->drop_cache(request.offset, request.bytes, request.is_write);
  if (code != 0) request.file->fail(action, code);
}

}  // namespace

DiskQueue::DiskQueue(std::unique_ptr<IoBackend> backend) : backend_(std::move(backend)) {}

void DiskQueue::submit(const DiskRequest& request, Priority priority, Done done) {
  // Pieces end on round offsets, since a drive is slower across the edges of its own units.
  const std::size_t skew = request.offset % kPieceBytes;
  const Done piece_done = after_all(ceil_div(skew + request.bytes, kPieceBytes), std::move(done));
  const std::scoped_lock lock(mutex_);
  for (std::size_t at = 0; at < request.bytes; at = round_up(skew + at + 1, kPieceBytes) - skew) {
    DiskRequest piece = request;
    piece.data += at;
    piece.offset += at;
    piece.bytes = std::min(kPieceBytes - piece.offset % kPieceBytes, request.bytes - at);
    if (at + piece.bytes < request.bytes) piece.optional_bytes = 0;
    waiting_[static_cast<std::size_t>(priority)].push_back({piece, piece_done});
  }
  fill();
}

void DiskQueue::fill() {
  for (auto& queue : waiting_) {
    for (; !queue.empty() && places_taken_ < kQueueDepth; queue.pop_front()) {
      places_taken_ += places_for(queue.front().request);
      issue(std::move(queue.front()));
    }
  }
}

void DiskQueue::issue(Piece piece) {
  const DiskRequest request = piece.request;
  const std::size_t skip = piece.moved_bytes;
  backend_->submit({request.file, request.is_write, request.data + skip, request.bytes - skip,
                    request.offset + skip, [this, piece = std::move(piece)](std::int64_t result) {
                      on_result(piece, result);
                    }});
}

void DiskQueue::on_result(Piece piece, std::int64_t result) {
  const DiskRequest& request = piece.request;
  const std::size_t reached = piece.moved_bytes + std::max<std::int64_t>(result, 0);
  const bool complete = reached + request.optional_bytes >= request.bytes;
  // Direct I/O can only carry on from a page boundary.
  const std::size_t resume_at = request.file->direct() ? round_down(reached, kPageBytes) : reached;
  if (result == -EINTR || result == -EAGAIN || (!complete && resume_at > piece.moved_bytes)) {
    piece.moved_bytes = resume_at;
    issue(std::move(piece));
    return;
  }
  auto error = capture_error([&] { check_outcome(request, result, complete); });
  {
    const std::scoped_lock lock(mutex_);
    places_taken_ -= places_for(request);
    fill();
  }
  piece.done(std::move(error));
}

}  // namespace overspill
