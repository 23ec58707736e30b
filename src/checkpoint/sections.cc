#include "checkpoint/sections.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/bytes.h"
#include "base/checksum.h"

namespace overspill {
namespace {

// Only what starts on a page can take the direct routes.
Place place_in_buffer(std::byte* data) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % kPageBytes == 0;
  return aligned ? Place::staging(data) : Place::of(Address{data});
}

// What one read of a checkpoint is for.
struct Piece {
  std::size_t section;
  const Segment* segment;
  std::size_t at;  // In the segment.
  std::size_t bytes;
  std::uint64_t offset;  // In the file.
};

std::vector<Piece> pieces_of(std::span<const Scattered> values, std::span<const Section> sections,
                             std::size_t most_bytes) {
  std::vector<Piece> pieces;
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint64_t offset = sections[i].offset;
    for (const Segment& segment : values[i].segments) {
      for (std::size_t at = 0; at < segment.bytes; at += most_bytes) {
        pieces.push_back({i, &segment, at, std::min(most_bytes, segment.bytes - at), offset + at});
      }
      offset += segment.bytes;
    }
  }
  return pieces;
}

}  // namespace

std::size_t Scattered::bytes() const {
  std::size_t total = 0;
  for (const Segment& segment : segments) total += segment.bytes;
  return total;
}

// The end of a file that is being written in whole pages.
class SectionStream::Appender {
 public:
  Appender(SectionStream& stream, const File* file, std::uint64_t offset)
      : stream_(stream), file_(file), offset_(offset) {}

  [[nodiscard]] std::uint64_t position() const { return offset_ + used_; }

  // Room to be filled before the next call: all of `bytes`, or else whole pages.
  std::span<std::byte> take(std::size_t bytes) {
    if (stream_.staging_.buffer_bytes() - used_ < std::min(bytes, kPageBytes)) flush();
    const std::size_t room = stream_.staging_.buffer_bytes() - used_;
    const std::size_t taken = bytes <= room ? bytes : round_down(room, kPageBytes);
    return {current().data + std::exchange(used_, used_ + taken), taken};
  }

  // Starts writing the whole pages, and carries the rest over to the next buffer.
  void flush() {
    Buffer& full = current();
    const std::size_t whole = round_down(used_, kPageBytes);
    if (file_ != nullptr && whole > 0) {
      stream_.disk_.submit({file_, true, full.data, whole, offset_}, Priority::kDemand,
                           full.io.add());
    }
    ++turn_;
    current().io.wait();
    std::memcpy(current().data, full.data + whole, used_ - whole);
    offset_ += whole;
    used_ -= whole;
  }

 private:
  Buffer& current() { return stream_.buffers_[turn_ % stream_.buffers_.size()]; }

  SectionStream& stream_;
  const File* file_;
  std::uint64_t offset_;  // Of the current buffer.
  std::size_t used_ = 0;
  std::size_t turn_ = 0;
};

SectionStream::SectionStream(Store& store, Mover& mover, DiskQueue& disk, BufferPool& staging)
    : store_(store), mover_(mover), disk_(disk), staging_(staging) {
  for (Buffer& buffer : buffers_) {
    staging_.borrow(0, [&buffer, done = buffer.io.add()](std::byte* data) {
      buffer.data = data;
      done(nullptr);
    });
    buffer.io.wait();
  }
}

SectionStream::~SectionStream() {
  for (Buffer& buffer : buffers_) {
    // I/O is outstanding only if an earlier error is on its way to the caller.
    capture_error([&] { buffer.io.wait(); });
    staging_.give_back(buffer.data);
  }
}

std::vector<Section> SectionStream::write(std::span<const Scattered> values, CheckpointWriter* to) {
  std::uint64_t total = 0;
  for (const Scattered& each : values) total += padded(each.bytes());
  Appender end(*this, to != nullptr ? &to->file() : nullptr, to != nullptr ? to->extend(total) : 0);

  std::vector<Section> sections;
  for (const Scattered& each : values) {
    Section& section = sections.emplace_back(Section{end.position(), each.bytes(), 0});
    const auto append = [&](const Segment& segment) {
      for (std::size_t at = 0; at < segment.bytes;) {
        const auto room = end.take(segment.bytes - at);
        fetch(segment, at, room);
        section.checksum = checksum(room, section.checksum);
        at += room.size();
      }
    };
    std::ranges::for_each(each.segments, append);
    append({.bytes = padded(section.bytes) - section.bytes});
  }
  end.flush();
  for (Buffer& buffer : buffers_) buffer.io.wait();
  return sections;
}

void SectionStream::read(std::span<const Scattered> values, std::span<const Section> sections,
                         const CheckpointReader& from) {
  const auto pieces = pieces_of(values, sections, staging_.buffer_bytes() - kPageBytes);
  const auto start_reading = [&](std::size_t i) {
    if (i >= pieces.size()) return;
    Buffer& buffer = buffers_[i % buffers_.size()];
    const std::size_t skew = pieces[i].offset % kPageBytes;
    disk_.submit(
        {&from.file(), false, buffer.data, padded(skew + pieces[i].bytes), pieces[i].offset - skew},
        Priority::kDemand, buffer.io.add());
  };
  for (std::size_t i = 0; i < buffers_.size(); ++i) start_reading(i);

  std::uint32_t sum = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = pieces[i];
    const Section& section = sections[piece.section];
    Buffer& buffer = buffers_[i % buffers_.size()];
    buffer.io.wait();
    std::byte* data = buffer.data + piece.offset % kPageBytes;
    const std::uint64_t end = piece.offset + piece.bytes;
    const bool is_last = end == section.offset + section.bytes;
    sum = checksum({data, (is_last ? padded(end) : end) - piece.offset}, sum);
    if (is_last && std::exchange(sum, 0) != section.checksum) {
      from.throw_damaged(values[piece.section].name + " fails its checksum");
    }
    deliver(*piece.segment, piece.at, {data, piece.bytes});
    start_reading(i + buffers_.size());
  }
}

void SectionStream::fetch(const Segment& segment, std::size_t at, std::span<std::byte> to) {
  if (segment.extent) {
    store_.read(*segment.extent, segment.offset + at, to.size(), place_in_buffer(to.data()));
  } else if (segment.memory) {
    copy(*segment.memory + at, place_in_buffer(to.data()), to.size());
  } else {
    std::ranges::fill(to, std::byte{0});
  }
}

void SectionStream::deliver(const Segment& segment, std::size_t at, std::span<std::byte> from) {
  if (segment.extent) {
    store_.write(*segment.extent, segment.offset + at, from.size(), place_in_buffer(from.data()));
  } else if (segment.memory) {
    copy(place_in_buffer(from.data()), *segment.memory + at, from.size());
  }
}

void SectionStream::copy(Place from, Place to, std::size_t bytes) {
  Waiter waiter;
  mover_.copy({from, to, bytes, Priority::kDemand, "checkpoint"}, waiter.add());
  waiter.wait();
}

}  // namespace overspill
