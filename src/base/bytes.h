#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace overspill {

inline constexpr std::size_t kKiB = std::size_t{1} << 10;
inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kGiB = std::size_t{1} << 30;

// Direct I/O needs addresses, offsets and lengths to be multiples of this.
inline constexpr std::size_t kPageBytes = 4 * kKiB;

constexpr std::size_t ceil_div(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit;
}
constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return ceil_div(value, unit) * unit;
}
constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value / unit * unit;
}
constexpr std::size_t padded(std::size_t bytes) { return round_up(bytes, kPageBytes); }
constexpr std::size_t saturating_sub(std::size_t a, std::size_t b) { return a > b ? a - b : 0; }

// "1.50GiB". Rounds up, so that a size quoted as sufficient is sufficient when typed back.
std::string format_bytes(std::uint64_t bytes);

// Reads a size as people type it: "8GiB", "8 GB", "1.5g", "4096". KB, MB, GB and TB are decimal,
// and the other units binary. Throws BudgetError.
std::uint64_t parse_bytes(const std::string& text);

}  // namespace overspill
