#include "base/checksum.h"

#include <gtest/gtest.h>

#include <random>
#include <string_view>
#include <vector>

#include "io/page_ledger.h"

namespace overspill::checksum_test {
namespace {

std::vector<std::byte> random_bytes(std::size_t count) {
  std::mt19937 random(0);
  std::vector<std::byte> bytes(count);
  for (std::byte& each : bytes) each = static_cast<std::byte>(random());
  return bytes;
}

TEST(Checksum, IsCrc32c) {
  constexpr std::string_view kDigits = "123456789";
  EXPECT_EQ(checksum(std::as_bytes(std::span(kDigits))), 0xe3069283);
}

TEST(Checksum, IsTheSameByEveryRouteAndInAnyPieces) {
  const auto bytes = random_bytes(70001);
  const std::span all(bytes);
  for (const std::size_t cut : {0, 1, 7, 8, 4096, 4099, 16385, 50000, 70001}) {
    EXPECT_EQ(checksum(all.subspan(cut), checksum(all.first(cut))), portable_checksum(all));
  }
}

TEST(PageLedger, FindsAFlippedBitOrAMisplacedPageInAnyRange) {
  auto bytes = random_bytes(9 * kPageBytes);
  const std::span pages(bytes);
  PageLedger ledger;
  ledger.record(kPageBytes, pages);
  EXPECT_FALSE(ledger.find_damage(3 * kPageBytes, pages.subspan(2 * kPageBytes)));
  EXPECT_EQ(ledger.find_damage(2 * kPageBytes, pages), 2 * kPageBytes);
  for (std::size_t at = 0; at < bytes.size(); at += 1237) {
    bytes[at] ^= std::byte{1} << at % 8;
    EXPECT_EQ(ledger.find_damage(kPageBytes, pages), kPageBytes + round_down(at, kPageBytes));
    bytes[at] ^= std::byte{1} << at % 8;
  }
  ledger.forget(0, 10 * kPageBytes);
  EXPECT_FALSE(ledger.find_damage(0, pages));
}

}  // namespace
}  // namespace overspill::checksum_test
