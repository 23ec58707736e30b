#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/types.h"
#include "io/file.h"
#include "memory/allocator.h"

namespace overspill {

// Values in the user's files, read in place.
struct Source {
  struct Range {
    std::shared_ptr<File> file;
    std::uint64_t offset_bytes = 0;
    std::size_t elements = 0;
    DType dtype = DType::kFloat32;
    float constant = 0;  // Stands for the file, if that is null.
  };
  std::vector<Range> ranges;
  DType dtype = DType::kFloat32;  // What they are converted to.

  // How far into a page the values from `offset` on should be put, to be read there directly.
  [[nodiscard]] std::size_t skew_at(std::uint64_t offset) const;
};

// Where some bytes are. It owns nothing.
struct Place {
  enum class Kind : std::uint8_t {
    kGpu,
    kPinned,   // RAM that is page-aligned, padded to a page, and pinned.
    kAligned,  // The same, but pageable.
    kSkewed,   // RAM that starts anywhere, and owns the rest of its first and last pages.
    kForeign,  // Any other RAM.
    kScratch,
    kSource,
  };

  static Place of(const Allocation& allocation) {
    const Kind in_ram = allocation.pinned() ? Kind::kPinned : Kind::kAligned;
    return {allocation.tier() == Tier::kGpu ? Kind::kGpu : in_ram, allocation.data()};
  }
  static Place of(Address address) {
    return {address.tier == Tier::kGpu ? Kind::kGpu : Kind::kForeign,
            static_cast<std::byte*>(address.pointer)};
  }
  static Place staging(std::byte* buffer) { return {Kind::kPinned, buffer}; }

  [[nodiscard]] bool on_gpu() const { return kind == Kind::kGpu; }
  [[nodiscard]] bool on_disk() const { return kind == Kind::kScratch || kind == Kind::kSource; }
  [[nodiscard]] bool in_ram() const { return !on_gpu() && !on_disk(); }
  [[nodiscard]] Place operator+(std::size_t bytes) const {
    return {kind, on_disk() ? nullptr : data + bytes, offset + bytes, source};
  }

  Kind kind = Kind::kForeign;
  std::byte* data = nullptr;       // In memory.
  std::uint64_t offset = 0;        // In scratch, or into the source's converted values.
  const Source* source = nullptr;  // For kSource.
};

}  // namespace overspill
