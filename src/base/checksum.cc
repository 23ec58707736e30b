#include "base/checksum.h"

#include <array>
#include <bit>
#include <cstring>

#include "base/bytes.h"

namespace overspill {
namespace {

static_assert(std::endian::native == std::endian::little);

// A remainder is a polynomial over GF(2), whose constant term is the highest bit.
using Remainder = std::uint32_t;
constexpr Remainder kPolynomial = 0x82f63b78;
constexpr Remainder kOne = 0x80000000;
constexpr std::size_t kWordBytes = sizeof(std::uint64_t);

// The instruction takes three cycles, and a new one can start on each.
constexpr std::size_t kPagesAtOnce = 4;

constexpr Remainder times_x(Remainder value) {
  return (value >> 1) ^ ((value & 1) != 0 ? kPolynomial : 0);
}

constexpr Remainder after_zeros(Remainder value, std::size_t bytes) {
  for (std::size_t bit = 0; bit < 8 * bytes; ++bit) value = times_x(value);
  return value;
}

constexpr Remainder product(Remainder a, Remainder b) {
  Remainder sum = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) sum ^= (a & kOne) != 0 ? b : 0;
  return sum;
}

// Entry [n][b] is what byte b adds when n more bytes follow it.
constexpr auto kByteTables = [] {
  std::array<std::array<Remainder, 256>, kWordBytes> tables{};
  for (Remainder byte = 0; byte < 256; ++byte) {
    Remainder value = byte;
    for (auto& table : tables) table[byte] = value = after_zeros(value, 1);
  }
  return tables;
}();

std::uint64_t word_at(const std::byte* data) {
  std::uint64_t word = 0;
  std::memcpy(&word, data, kWordBytes);
  return word;
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) void sum_pages_at_once(const std::byte* pages,
                                                         std::uint32_t* sums) {
  std::uint64_t a = ~Remainder{0};
  std::uint64_t b = a;
  std::uint64_t c = a;
  std::uint64_t d = a;
  for (const std::byte* at = pages; at < pages + kPageBytes; at += kWordBytes) {
    a = __builtin_ia32_crc32di(a, word_at(at));
    b = __builtin_ia32_crc32di(b, word_at(at + kPageBytes));
    c = __builtin_ia32_crc32di(c, word_at(at + 2 * kPageBytes));
    d = __builtin_ia32_crc32di(d, word_at(at + 3 * kPageBytes));
  }
  for (const std::uint64_t value : {a, b, c, d}) *sums++ = ~static_cast<Remainder>(value);
}

__attribute__((target("sse4.2"))) std::uint32_t sum_words(std::span<const std::byte> words,
                                                          std::uint32_t earlier) {
  std::uint64_t value = ~earlier;
  for (std::size_t at = 0; at < words.size(); at += kWordBytes) {
    value = __builtin_ia32_crc32di(value, word_at(&words[at]));
  }
  return ~static_cast<Remainder>(value);
}
#endif

std::uint32_t serial_checksum(std::span<const std::byte> bytes, std::uint32_t earlier) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    const std::size_t whole = round_down(bytes.size(), kWordBytes);
    earlier = sum_words(bytes.first(whole), earlier);
    bytes = bytes.subspan(whole);
  }
#endif
  return portable_checksum(bytes, earlier);
}

}  // namespace

std::uint32_t portable_checksum(std::span<const std::byte> bytes, std::uint32_t earlier) {
  Remainder value = ~earlier;
  for (; bytes.size() >= kWordBytes; bytes = bytes.subspan(kWordBytes)) {
    const std::uint64_t word = word_at(bytes.data()) ^ value;
    value = 0;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kWordBytes; ++i) {
      value ^= kByteTables[kWordBytes - 1 - i][word >> 8 * i & 0xff];
    }
  }
  for (const std::byte byte : bytes) {
    value = (value >> 8) ^ kByteTables[0][(value ^ std::to_integer<Remainder>(byte)) & 0xff];
  }
  return ~value;
}

void page_checksums(const std::byte* pages, std::span<std::uint32_t> sums) {
  std::size_t i = 0;
#ifdef __x86_64__
  for (; i + kPagesAtOnce <= sums.size() && __builtin_cpu_supports("sse4.2"); i += kPagesAtOnce) {
    sum_pages_at_once(pages + i * kPageBytes, &sums[i]);
  }
#endif
  for (; i < sums.size(); ++i) sums[i] = serial_checksum({pages + i * kPageBytes, kPageBytes}, 0);
}

std::uint32_t checksum(std::span<const std::byte> bytes, std::uint32_t earlier) {
  constexpr Remainder kPageShift = after_zeros(kOne, kPageBytes);
  constexpr std::size_t kRunBytes = kPagesAtOnce * kPageBytes;
  for (; bytes.size() >= kRunBytes; bytes = bytes.subspan(kRunBytes)) {
    std::array<std::uint32_t, kPagesAtOnce> sums{};
    page_checksums(bytes.data(), sums);
    for (const std::uint32_t sum : sums) earlier = product(kPageShift, earlier) ^ sum;
  }
  return serial_checksum(bytes, earlier);
}

}  // namespace overspill
