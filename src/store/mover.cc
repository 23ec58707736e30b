#include "store/mover.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/bytes.h"

namespace overspill {
namespace {

using Kind = Place::Kind;

constexpr std::size_t kMemcpyBytes = 4 * kMiB;
constexpr std::size_t kChecksumBytes = 2 * kMiB;

bool reaches(const Place& a, const Place& b) {
  if (a.on_gpu()) return b.on_gpu() || b.kind == Kind::kPinned;
  if (a.on_disk()) return b.kind == Kind::kPinned || b.kind == Kind::kAligned;
  return b.in_ram();
}

}  // namespace

void Mover::copy(const Transfer& transfer, Done done) {
  const bool is_read = transfer.from.on_disk() || transfer.from.kind == Kind::kSource;
  if (is_read && transfer.to.on_gpu()) to_gpu_.note_read_for_gpu();
  if (transfer.from.kind == Kind::kSource) {
    copy_from_source(transfer, std::move(done));
  } else if (reaches(transfer.from, transfer.to) || reaches(transfer.to, transfer.from)) {
    copy_directly(transfer, std::move(done));
  } else {
    copy_through_staging(transfer, std::move(done));
  }
}

void Mover::copy_directly(const Transfer& transfer, Done done) {
  if (transfer.from.on_disk() || transfer.to.on_disk()) {
    copy_with_scratch(transfer, std::move(done));
    return;
  }
  if (transfer.from.in_ram() && transfer.to.in_ram()) {
    copy_in_ram(transfer, std::move(done));
    return;
  }
  const bool to_gpu = transfer.to.on_gpu();
  if (transfer.from.on_gpu() != to_gpu) {
    done = processors_.recorder().track(to_gpu ? Lane::kToDevice : Lane::kFromDevice, transfer.name,
                                        transfer.bytes, std::move(done));
  }
  if (to_gpu)
    return to_gpu_.copy(transfer.to.data, transfer.from.data, transfer.bytes, std::move(done));
  processors_.gpu()->copy(Direction::kFromGpu, transfer.to.data, transfer.from.data, transfer.bytes,
                          std::move(done));
}

void Mover::copy_in_ram(const Transfer& transfer, Done done) {
  const Done piece_done = after_all(ceil_div(transfer.bytes, kMemcpyBytes), std::move(done));
  for (std::size_t at = 0; at < transfer.bytes; at += kMemcpyBytes) {
    processors_.workers().submit([piece = transfer.part(at, kMemcpyBytes), piece_done] {
      std::memcpy(piece.to.data, piece.from.data, piece.bytes);
      piece_done(nullptr);
    });
  }
}

// A piece at a time, so that the disk and the checksums overlap.
void Mover::copy_with_scratch(const Transfer& transfer, Done done) {
  const bool is_write = transfer.to.on_disk();
  Transfer whole = transfer;
  whole.bytes = padded(transfer.bytes);
  const Done piece_done =
      after_all(ceil_div(whole.bytes, kChecksumBytes),
                processors_.recorder().track(is_write ? Lane::kDiskWrite : Lane::kDiskRead,
                                             whole.name, whole.bytes, std::move(done)));
  for (std::size_t at = 0; at < whole.bytes; at += kChecksumBytes) {
    const Transfer piece = whole.part(at, kChecksumBytes);
    is_write ? write_scratch(piece, piece_done) : read_scratch(piece, piece_done);
  }
}

void Mover::write_scratch(const Transfer& piece, Done done) {
  processors_.workers().submit([this, piece, done = std::move(done)] {
    if (auto error = capture_error([&] {
          scratch_.record(piece.to.offset, {piece.from.data, piece.bytes});
        })) {
      return done(std::move(error));
    }
    submit(scratch_.requests(true, piece.from.data, piece.bytes, piece.to.offset), piece.priority,
           done);
  });
}

void Mover::read_scratch(const Transfer& piece, Done done) {
  const auto verify = [this, piece](Done next) {
    processors_.workers().submit([this, piece, next = std::move(next)] {
      next(capture_error([&] {
        scratch_.verify(piece.from.offset, {piece.to.data, piece.bytes}, piece.name);
      }));
    });
  };
  submit(scratch_.requests(false, piece.to.data, piece.bytes, piece.from.offset), piece.priority,
         then(verify, std::move(done)));
}

void Mover::submit(const std::vector<DiskRequest>& requests, Priority priority, Done done) {
  const Done request_done = after_all(requests.size(), std::move(done));
  for (const DiskRequest& request : requests) disk_.submit(request, priority, request_done);
}

void Mover::with_buffer(Priority priority, std::function<void(std::byte*, Done)> use, Done done) {
  staging_.borrow(static_cast<std::size_t>(priority),
                  [this, use = std::move(use), done = std::move(done)](std::byte* buffer) {
                    use(buffer, [this, buffer, done](std::exception_ptr error) {
                      staging_.give_back(buffer);
                      done(std::move(error));
                    });
                  });
}

void Mover::copy_through_staging(const Transfer& transfer, Done done) {
  // Scratch is read in whole pages.
  const std::size_t skew = transfer.from.on_disk() ? transfer.from.offset % kPageBytes : 0;
  const std::size_t step = staging_.buffer_bytes() - padded(skew);
  const Done piece_done = after_all(ceil_div(transfer.bytes, step), std::move(done));
  for (std::size_t at = 0; at < transfer.bytes; at += step) {
    const auto relay = [this, skew, piece = transfer.part(at, step)](std::byte* buffer,
                                                                     Done relayed) {
      Transfer in = piece;
      Transfer out = piece;
      in.from.offset -= skew;
      in.bytes += skew;
      in.to = Place::staging(buffer);
      out.from = in.to + skew;
      copy_directly(in, then([this, out](Done next) { copy_directly(out, std::move(next)); },
                             std::move(relayed)));
    };
    with_buffer(transfer.priority, relay, piece_done);
  }
}

}  // namespace overspill
