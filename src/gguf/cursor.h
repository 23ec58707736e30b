#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace overspill::gguf {

// A file on a disk or on a server.
struct Source {
  std::string name;  // For messages.
  std::uint64_t size_bytes = 0;
  // Gives fewer bytes than asked only if the file ends there.
  std::function<std::string(std::uint64_t offset, std::size_t bytes)> read;
};

inline constexpr std::uint64_t kLongestHeaderBytes = 100'000'000;

// Reads a header from front to back, and holds only the part that it is in.
class Cursor {
 public:
  explicit Cursor(const Source& source) : source_(source) {}

  [[nodiscard]] std::uint64_t position() const { return position_; }
  // Names what is being read, for messages.
  void enter(std::string part) { part_ = std::move(part); }
  [[nodiscard]] const std::string& part() const { return part_; }

  // Throws FormatError unless the header has room for that many more items.
  void require(std::uint64_t count, std::size_t item_bytes) const;
  // Valid until the next call.
  std::string_view take(std::uint64_t bytes);

  template <typename T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  // Throws a FormatError that gives `cause`.
  [[noreturn]] void fail(const std::string& cause) const;

 private:
  void fill(std::size_t bytes);

  const Source& source_;
  std::string part_ = "its header";
  std::uint64_t position_ = 0;
  std::string buffer_;
  std::size_t taken_ = 0;  // Of the buffer.
};

}  // namespace overspill::gguf
