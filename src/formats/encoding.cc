#include "formats/encoding.h"

#include <algorithm>
#include <array>

#include "formats/formats.h"

namespace overspill {
namespace {

template <typename Format>
constexpr Encoding encoding_at(std::size_t index) {
  Encoding encoding{index, Format::kName, Format::kValues, Format::kBytes, Format::kScaleBytes, {}};
  if constexpr (Format::kFamily == element::Family::kScaled) encoding.layout = Format::layout;
  return encoding;
}

constexpr auto kEncodings = [] {
  std::size_t index = 0;
#define OVERSPILL_ENCODING(Format) encoding_at<element::Format>(index++),
  return std::array{OVERSPILL_FORMATS(OVERSPILL_ENCODING)};
#undef OVERSPILL_ENCODING
}();

}  // namespace

std::span<const Encoding> encodings() { return kEncodings; }

const Encoding* find_encoding(std::string_view name) {
  const auto* found = std::ranges::find(kEncodings, name, &Encoding::name);
  return found == kEncodings.end() ? nullptr : found;
}

const Encoding& encoding_of(DType floats) {
  return kEncodings.at(static_cast<std::size_t>(floats));
}

}  // namespace overspill
