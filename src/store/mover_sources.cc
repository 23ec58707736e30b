// Reading the user's files, which are rarely aligned. Whole pages are read into staging and the
// values taken from there, unless their target lies as far into a page as they do.

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "store/mover.h"

namespace overspill {
namespace {

// A shorter range among others is staged, since then it may share a read with its neighbours.
constexpr std::size_t kLeastDirectBytes = 64 * kKiB;

// Plans the reads of one transfer. Positions count the transfer's elements.
class SourceReads {
 public:
  SourceReads(const Transfer& transfer, std::size_t buffer_bytes)
      : transfer_(transfer),
        dtype_(transfer.from.source->dtype),
        elements_(transfer.bytes / size_of(dtype_)),
        buffer_bytes_(buffer_bytes) {
    std::size_t skip = transfer.from.offset / size_of(dtype_);
    std::size_t position = 0;
    for (const Source::Range& range : transfer.from.source->ranges) {
      const std::size_t skipped = std::min(skip, range.elements);
      const std::size_t count = std::min(range.elements - skipped, elements_ - position);
      if (count > 0) add(slice(range, skipped, count), position);
      skip -= skipped;
      position += count;
    }
    join_neighbours();
  }

  std::vector<DiskRequest> direct;
  // Each range is read at once, and fills its pieces in turn.
  std::vector<std::pair<Source::Range, std::vector<Transfer>>> staged;

 private:
  static Source::Range slice(Source::Range range, std::size_t first, std::size_t count) {
    range.offset_bytes += first * size_of(range.dtype);
    range.elements = count;
    return range;
  }

  void add(const Source::Range& range, std::size_t position) {
    const std::size_t element_bytes = size_of(dtype_);
    std::byte* to = transfer_.to.data + position * element_bytes;
    const std::uint64_t begin = range.offset_bytes;
    const std::uint64_t end = begin + range.elements * element_bytes;
    // A page that two ranges share cannot be read over.
    const std::uint64_t low = position == 0 ? round_down(begin, kPageBytes) : padded(begin);
    const std::uint64_t high =
        position + range.elements == elements_ ? padded(end) : round_down(end, kPageBytes);
    if (transfer_.to.kind != Place::Kind::kSkewed || range.dtype != dtype_ || !range.file ||
        low >= high || begin % element_bytes != 0 ||
        end - begin < std::min(kLeastDirectBytes, transfer_.bytes) ||
        reinterpret_cast<std::uintptr_t>(to) % kPageBytes != begin % kPageBytes) {
      return stage(range, position);
    }
    direct.push_back({range.file.get(), false, to + static_cast<std::ptrdiff_t>(low - begin),
                      high - low, low, saturating_sub(high, end)});
    const std::size_t tail = saturating_sub(end, high) / element_bytes;
    stage(slice(range, 0, saturating_sub(low, begin) / element_bytes), position);
    stage(slice(range, range.elements - tail, tail), position + range.elements - tail);
  }

  // A staged read has the elements that start in one such stretch of the file. That is whole pages,
  // so that the next read need not take the last one again.
  [[nodiscard]] std::size_t stretch_bytes(const Source::Range& range) const {
    const std::size_t element_bytes = size_of(range.dtype);
    const std::size_t overhang = range.offset_bytes % element_bytes == 0 ? 0 : kPageBytes;
    if (range.dtype == dtype_) return buffer_bytes_ - overhang;
    // A conversion keeps the buffer's second half for its output.
    const std::size_t half = buffer_bytes_ / 2;
    return std::min(half - overhang, half / size_of(DType::kFloat32) * element_bytes);
  }

  void stage(const Source::Range& range, std::size_t position) {
    const std::size_t stretch = stretch_bytes(range);
    for (std::size_t at = 0, count = 0; at < range.elements; at += count) {
      const std::size_t left = stretch - slice(range, at, 0).offset_bytes % stretch;
      count = std::min(ceil_div(left, size_of(range.dtype)), range.elements - at);
      const Transfer piece =
          transfer_.part((position + at) * size_of(dtype_), count * size_of(dtype_));
      staged.push_back({slice(range, at, count), {piece}});
    }
  }

  // A weight's rows may lie together in their file, but in another order.
  void join_neighbours() {
    auto apart = std::exchange(staged, {});
    std::ranges::sort(apart, {}, [](const auto& each) {
      return std::tie(each.first.file, each.first.offset_bytes);
    });
    for (auto& [range, pieces] : apart) {
      if (staged.empty() || !can_join(staged.back().first, range)) {
        staged.emplace_back(std::move(range), std::move(pieces));
        continue;
      }
      staged.back().first.elements += range.elements;
      staged.back().second.push_back(std::move(pieces.front()));
    }
  }

  [[nodiscard]] bool can_join(const Source::Range& first, const Source::Range& next) const {
    return first.file && first.file == next.file && first.dtype == next.dtype &&
           first.offset_bytes + first.elements * size_of(first.dtype) == next.offset_bytes &&
           first.offset_bytes / stretch_bytes(first) == next.offset_bytes / stretch_bytes(first);
  }

  const Transfer& transfer_;
  DType dtype_;
  std::size_t elements_;
  std::size_t buffer_bytes_;
};

}  // namespace

std::size_t Source::skew_at(std::uint64_t offset) const {
  for (const Range& range : ranges) {
    const std::size_t bytes = range.elements * size_of(dtype);
    if (offset < bytes) {
      const bool is_usable = range.dtype == dtype && range.offset_bytes % size_of(dtype) == 0;
      return is_usable ? (range.offset_bytes + offset) % kPageBytes : 0;
    }
    offset -= bytes;
  }
  return 0;
}

void Mover::copy_from_source(const Transfer& transfer, Done done) {
  SourceReads reads(transfer, staging_.buffer_bytes());
  const Done piece_done = after_all(reads.direct.size() + reads.staged.size(), std::move(done));
  for (auto& piece : reads.staged) {
    with_buffer(
        transfer.priority,
        [this, dtype = transfer.from.source->dtype, piece = std::move(piece)](std::byte* buffer,
                                                                              Done read) {
          read_source_piece(piece.first, dtype, piece.second, buffer, std::move(read));
        },
        piece_done);
  }
  for (const DiskRequest& request : reads.direct) {
    disk_.submit(
        request, transfer.priority,
        processors_.recorder().track(Lane::kDiskRead, transfer.name, request.bytes, piece_done));
  }
}

void Mover::read_source_piece(const Source::Range& range, DType dtype, std::vector<Transfer> pieces,
                              std::byte* buffer, Done done) {
  const std::size_t skew = range.offset_bytes % kPageBytes;
  const std::size_t needed = skew + range.elements * size_of(range.dtype);
  const Transfer piece = pieces.front();
  std::byte* converted = buffer + staging_.buffer_bytes() / 2;
  std::byte* next_values = range.dtype == dtype ? buffer + skew : converted;
  for (Transfer& each : pieces) {
    each.from = Place::staging(next_values);
    next_values += each.bytes;
  }

  std::function<void(Done)> deliver = [this, pieces = std::move(pieces)](Done next) {
    const Done piece_done = after_all(pieces.size(), std::move(next));
    for (const Transfer& each : pieces) copy_directly(each, piece_done);
  };
  if (range.dtype != dtype) {
    deliver = [=, this, copy = std::move(deliver), values = buffer + skew](Done next) {
      processors_.workers().submit([=, this, next = std::move(next)] {
        processors_.kernels().convert(dtype, converted, range.dtype, values, range.elements);
        copy(next);
      });
    };
  }
  if (!range.file) {
    std::memcpy(buffer, &range.constant, sizeof(range.constant));
    return processors_.workers().submit([deliver, done] { deliver(done); });
  }
  disk_.submit({range.file.get(), false, buffer, padded(needed), range.offset_bytes - skew,
                padded(needed) - needed},
               piece.priority,
               processors_.recorder().track(Lane::kDiskRead, piece.name, padded(needed),
                                            then(std::move(deliver), std::move(done))));
}

}  // namespace overspill
