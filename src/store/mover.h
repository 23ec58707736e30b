#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include "device/processors.h"
#include "io/disk_queue.h"
#include "io/scratch.h"
#include "memory/staging_buffers.h"
#include "store/link_pacer.h"
#include "store/place.h"

namespace overspill {

struct Transfer {
  Place from;
  Place to;
  std::size_t bytes = 0;
  Priority priority = Priority::kDemand;
  std::string name;  // For the timeline.

  // What starts `at` bytes in, up to `most_bytes` long.
  [[nodiscard]] Transfer part(std::size_t at, std::size_t most_bytes) const {
    return {from + at, to + at, std::min(most_bytes, bytes - at), priority, name};
  }
};

// Copies between any two places, through staging buffers where they have no direct route.
// What comes back from scratch is checked against what went in. Thread-safe. Transfers must have
// finished before it is destroyed.
class Mover {
 public:
  // Staging buffers must have at least four pages.
  Mover(Processors& processors, DiskQueue& disk, Scratch& scratch, StagingBuffers& staging)
      : processors_(processors), disk_(disk), scratch_(scratch), staging_(staging) {}

  // `done` is called from another thread. `bytes` is positive. A range that is written to scratch,
  // or read from it into aligned RAM, starts on a page and owns the rest of its last page. A source
  // can only be copied to memory.
  void copy(const Transfer& transfer, Done done);
  void forget_reads() { to_gpu_.forget_reads(); }

 private:
  void copy_directly(const Transfer& transfer, Done done);
  void copy_in_ram(const Transfer& transfer, Done done);
  void copy_with_scratch(const Transfer& transfer, Done done);
  void write_scratch(const Transfer& piece, Done done);
  void read_scratch(const Transfer& piece, Done done);
  void submit(const std::vector<DiskRequest>& requests, Priority priority, Done done);
  void copy_through_staging(const Transfer& transfer, Done done);

  // ---- From the user's files (mover_sources.cc)

  void copy_from_source(const Transfer& transfer, Done done);
  void read_source_piece(const Source::Range& range, DType dtype, std::vector<Transfer> pieces,
                         std::byte* buffer, Done done);

  // Runs `use` on a staging buffer, and gives the buffer back before calling `done`.
  void with_buffer(Priority priority, std::function<void(std::byte*, Done)> use, Done done);

  Processors& processors_;
  DiskQueue& disk_;
  Scratch& scratch_;
  StagingBuffers& staging_;
  LinkPacer to_gpu_{[this](std::byte* to, const std::byte* from, std::size_t bytes, Done done) {
    processors_.gpu()->copy(Direction::kToGpu, to, from, bytes, std::move(done));
  }};
};

}  // namespace overspill
