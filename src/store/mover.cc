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

// The part of `whole` that starts `at` bytes in, up to `bytes` long.
Transfer part_of(const Transfer& whole, std::size_t at, std::size_t bytes) {
  return {whole.from + at, whole.to + at, std::min(bytes, whole.bytes - at), whole.priority,
          whole.name};
}

// A callback that goes on to `next` after success, and to `done` after failure.
Done then(std::function<void(Done)> next, Done done) {
  return [next = std::move(next), done = std::move(done)](std::exception_ptr error) {
    if (error) {
      done(std::move(error));
    } else {
      next(done);
    }
  };
}

}  // namespace

void Mover::copy(const Transfer& transfer, Done done) {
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
    done = machine_.recorder().track(to_gpu ? Lane::kToDevice : Lane::kFromDevice, transfer.name,
                                     transfer.bytes, std::move(done));
  }
  machine_.gpu()->copy(to_gpu ? Direction::kToGpu : Direction::kFromGpu, transfer.to.data,
                       transfer.from.data, transfer.bytes, std::move(done));
}

void Mover::copy_in_ram(const Transfer& transfer, Done done) {
  const Done piece_done = after_all(ceil_div(transfer.bytes, kMemcpyBytes), std::move(done));
  for (std::size_t at = 0; at < transfer.bytes; at += kMemcpyBytes) {
    machine_.workers().submit([piece = part_of(transfer, at, kMemcpyBytes), piece_done] {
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
                machine_.recorder().track(is_write ? Lane::kDiskWrite : Lane::kDiskRead, whole.name,
                                          whole.bytes, std::move(done)));
  for (std::size_t at = 0; at < whole.bytes; at += kChecksumBytes) {
    const Transfer piece = part_of(whole, at, kChecksumBytes);
    is_write ? write_scratch(piece, piece_done) : read_scratch(piece, piece_done);
  }
}

void Mover::write_scratch(const Transfer& piece, Done done) {
  machine_.workers().submit([this, piece, done = std::move(done)] {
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
    machine_.workers().submit([this, piece, next = std::move(next)] {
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
    const auto relay = [this, skew, piece = part_of(transfer, at, step)](std::byte* buffer,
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

// Sources are rarely aligned, so whole pages are read into staging and the values taken from there.
void Mover::copy_from_source(const Transfer& transfer, Done done) {
  const Source& source = *transfer.from.source;
  const std::size_t element_bytes = size_of(source.dtype);
  const std::size_t first = transfer.from.offset / element_bytes;
  const std::size_t last = first + transfer.bytes / element_bytes;

  std::vector<std::pair<Source::Range, Transfer>> pieces;
  std::size_t range_start = 0;
  for (const Source::Range& range : source.ranges) {
    // A conversion keeps the buffer's second half for its output.
    const std::size_t step =
        range.dtype == source.dtype
            ? (staging_.buffer_bytes() - kPageBytes) / element_bytes
            : (staging_.buffer_bytes() / 2 - kPageBytes) / size_of(DType::kFloat32);
    const std::size_t stop = std::min(last, range_start + range.elements);
    for (std::size_t at = std::max(first, range_start); at < stop; at += step) {
      Source::Range part = range;
      part.offset_bytes += (at - range_start) * size_of(range.dtype);
      part.elements = std::min(step, stop - at);
      pieces.emplace_back(
          part, part_of(transfer, (at - first) * element_bytes, part.elements * element_bytes));
    }
    range_start += range.elements;
  }

  const Done piece_done = after_all(pieces.size(), std::move(done));
  for (auto& piece : pieces) {
    with_buffer(
        transfer.priority,
        [this, dtype = source.dtype, piece = std::move(piece)](std::byte* buffer, Done read) {
          read_source_piece(piece.first, dtype, piece.second, buffer, std::move(read));
        },
        piece_done);
  }
}

void Mover::read_source_piece(const Source::Range& range, DType dtype, const Transfer& piece,
                              std::byte* buffer, Done done) {
  const std::size_t skew = range.offset_bytes % kPageBytes;
  const std::size_t needed = skew + range.elements * size_of(range.dtype);
  Transfer out = piece;
  out.from = Place::staging(buffer + skew);

  std::function<void(Done)> deliver = [this, out](Done next) {
    copy_directly(out, std::move(next));
  };
  if (range.dtype != dtype) {
    out.from = Place::staging(buffer + staging_.buffer_bytes() / 2);
    deliver = [this, out, range, dtype, values = buffer + skew](Done next) {
      machine_.workers().submit([this, out, range, dtype, values, next = std::move(next)] {
        machine_.kernels().convert(dtype, out.from.data, range.dtype, values, range.elements);
        copy_directly(out, next);
      });
    };
  }
  disk_.submit({range.file.get(), false, buffer, padded(needed), range.offset_bytes - skew,
                padded(needed) - needed},
               piece.priority,
               machine_.recorder().track(Lane::kDiskRead, piece.name, padded(needed),
                                         then(std::move(deliver), std::move(done))));
}

}  // namespace overspill
