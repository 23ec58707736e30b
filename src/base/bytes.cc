#include "base/bytes.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string_view>
#include <utility>

#include "overspill/error.h"

namespace overspill {

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array<std::pair<std::uint64_t, const char*>, 4> kUnits{
      {{kGiB * kKiB, "TiB"}, {kGiB, "GiB"}, {kMiB, "MiB"}, {kKiB, "KiB"}}};
  for (const auto& [unit, name] : kUnits) {
    if (bytes < unit) continue;
    const std::uint64_t hundredths = bytes / unit * 100 + ceil_div(bytes % unit * 100, unit);
    std::string text = std::to_string(hundredths / 100);
    if (hundredths % 100 != 0) text.append(".").append(std::to_string(100 + hundredths % 100), 1);
    return text + name;
  }
  return std::to_string(bytes) + "B";
}

std::uint64_t parse_bytes(const std::string& text) {
  const std::size_t start = std::min(text.find_first_not_of(" \t"), text.size());
  const char* end = text.data() + text.size();
  double number = -1;
  std::string unit;
  for (const char* c = std::from_chars(text.data() + start, end, number).ptr; c < end; ++c) {
    const auto letter = static_cast<unsigned char>(*c);
    if (std::isspace(letter) == 0) unit += static_cast<char>(std::tolower(letter));
  }
  const std::size_t prefix =
      unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (prefix != std::string::npos) {
    unit.erase(0, 1);
    number *= std::pow(unit == "b" ? 1000 : 1024, prefix + 1);
    if (unit == "i" || unit == "ib") unit.clear();
  }
  if (std::isnan(number) || number < 0 || number >= 0x1p63 || (!unit.empty() && unit != "b")) {
    throw BudgetError("cannot read '" + text +
                      "' as a size. Write it like 8GiB, 512M or 1.5GB, or as \"auto\".");
  }
  return static_cast<std::uint64_t>(std::ceil(number));
}

}  // namespace overspill
