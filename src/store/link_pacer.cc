#include "store/link_pacer.h"

#include <algorithm>
#include <vector>

namespace overspill {

void LinkPacer::note_read_for_gpu() {
  const std::scoped_lock lock(mutex_);
  paced_bytes_left_ = kPacedBytes;
}

void LinkPacer::forget_reads() {
  const std::scoped_lock lock(mutex_);
  paced_bytes_left_ = 0;
}

void LinkPacer::copy(std::byte* to, const std::byte* from, std::size_t bytes, Done done) {
  std::unique_lock lock(mutex_);
  if (bytes <= kPieceBytes || (paced_bytes_left_ == 0 && waiting_.empty())) {
    lock.unlock();
    return send_(to, from, bytes, std::move(done));
  }
  paced_bytes_left_ = saturating_sub(paced_bytes_left_, bytes);
  const Done piece_done = after_all(ceil_div(bytes, kPieceBytes), std::move(done));
  for (std::size_t at = 0; at < bytes; at += kPieceBytes) {
    waiting_.push_back({to + at, from + at, std::min(kPieceBytes, bytes - at), piece_done});
  }
  lock.unlock();
  send_more(0);
}

void LinkPacer::send_more(std::size_t finished) {
  std::vector<Piece> next;
  {
    const std::scoped_lock lock(mutex_);
    for (in_flight_ -= finished; in_flight_ < kPiecesInFlight && !waiting_.empty(); ++in_flight_) {
      next.push_back(std::move(waiting_.front()));
      waiting_.pop_front();
    }
  }
  for (Piece& piece : next) {
    send_(piece.to, piece.from, piece.bytes,
          [this, done = std::move(piece.done)](std::exception_ptr error) {
            send_more(1);  // First, since this may be destroyed once the last copy is done.
            done(std::move(error));
          });
  }
}

}  // namespace overspill
