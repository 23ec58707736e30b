#pragma once

// The linker sends the library's file system calls through here, so that tests can spoil them.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

namespace overspill {

struct SystemCall {
  std::string_view name;
  int descriptor = -1;
  std::uint64_t offset = 0;
  std::size_t bytes = 0;  // A hook may lower it.
  int file_flags = 0;     // For "set_flags".
};

// While it lives, `hook` sees each call before it is made, one at a time, and returns an errno
// value to fail it with, or 0.
class Interception {
 public:
  explicit Interception(std::function<int(SystemCall&)> hook);
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception();
};

}  // namespace overspill
