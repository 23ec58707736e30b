#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace overspill {

// CRC-32C, as in iSCSI and ext4. `earlier` is the checksum of the bytes before these.
std::uint32_t checksum(std::span<const std::byte> bytes, std::uint32_t earlier = 0);

// The same without the processor's instruction for it.
std::uint32_t portable_checksum(std::span<const std::byte> bytes, std::uint32_t earlier = 0);

// The checksum of each page, for as many pages as `sums` has room for.
void page_checksums(const std::byte* pages, std::span<std::uint32_t> sums);

}  // namespace overspill
