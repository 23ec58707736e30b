#include "gguf/cursor.h"

#include <algorithm>
#include <bit>

#include "base/bytes.h"
#include "overspill/error.h"

namespace overspill::gguf {

static_assert(std::endian::native == std::endian::little);

void Cursor::require(std::uint64_t count, std::size_t item_bytes) const {
  if (count > (source_.size_bytes - position_) / item_bytes) {
    fail("it ends before " + part_ + " does");
  }
  if (count > (kLongestHeaderBytes - position_) / item_bytes) {
    fail(part_ + " would make its header longer than the limit of " +
         std::to_string(kLongestHeaderBytes / 1'000'000) + " MB");
  }
}

std::string_view Cursor::take(std::uint64_t bytes) {
  require(bytes, 1);
  if (bytes > buffer_.size() - taken_) fill(bytes);
  const std::string_view taken(buffer_.data() + taken_, bytes);
  taken_ += bytes;
  position_ += bytes;
  return taken;
}

void Cursor::fill(std::size_t bytes) {
  // Reads grow, so that a short header costs few bytes from a server and a long one few requests.
  const auto step = std::clamp<std::uint64_t>(4 * position_, 256 * kKiB, 4 * kMiB);
  buffer_.erase(0, taken_);
  taken_ = 0;
  buffer_.reserve(bytes + step);
  while (buffer_.size() < bytes) {
    const std::uint64_t offset = position_ + buffer_.size();
    const std::uint64_t wanted = std::clamp<std::uint64_t>(bytes - buffer_.size(), step, 4 * kMiB);
    const std::string more = source_.read(offset, std::min(wanted, source_.size_bytes - offset));
    if (more.empty()) fail("it ends before " + part_ + " does");
    buffer_ += more;
  }
}

void Cursor::fail(const std::string& cause) const {
  throw FormatError(source_.name + " is not a valid GGUF file: " + cause + ". Download it again.");
}

}  // namespace overspill::gguf
