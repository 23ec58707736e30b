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
  if (const std::size_t held = buffer_.size() - taken_; bytes > held) {
    // Reads grow, so that a short header costs few bytes from a server and a long one few requests.
    const std::uint64_t ahead = std::clamp<std::uint64_t>(4 * position_, 256 * kKiB, 4 * kMiB);
    const std::uint64_t offset = position_ + held;
    const std::size_t more = std::min(std::max(bytes - held, ahead), source_.size_bytes - offset);
    buffer_.erase(0, taken_);
    taken_ = 0;
    buffer_ += source_.read(offset, more);
    if (buffer_.size() < bytes) fail("it ends before " + part_ + " does");
  }
  const std::string_view taken(buffer_.data() + taken_, bytes);
  taken_ += bytes;
  position_ += bytes;
  return taken;
}

void Cursor::fail(const std::string& cause) const {
  throw FormatError(source_.name + " is not a valid GGUF file: " + cause + ". Download it again.");
}

}  // namespace overspill::gguf
