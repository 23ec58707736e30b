#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "io/file.h"

namespace overspill {

// One system call's worth of I/O.
struct IoOperation {
  const File* file = nullptr;
  bool is_write = false;
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::uint64_t offset = 0;
  // Gets the bytes moved, which may be fewer than asked for, or a negated errno value.
  std::function<void(std::int64_t)> finished;
};

// Makes the system call on this thread, and returns what `finished` should get.
std::int64_t perform(const IoOperation& operation);

// The most operations that a back end is given at once.
inline constexpr std::size_t kQueueDepth = 128;
// Unless they are small reads, this many keep a drive busy, and more would only delay urgent ones.
inline constexpr std::size_t kBulkQueueDepth = 32;

// Thread-safe. `finished` is called on one of the back end's threads, never from inside `submit`.
class IoBackend {
 public:
  virtual ~IoBackend() = default;
  [[nodiscard]] virtual const char* name() const = 0;
  virtual void submit(IoOperation operation) = 0;
};

std::unique_ptr<IoBackend> make_thread_backend();

// Null where the library was built without liburing, or the kernel refuses io_uring.
std::unique_ptr<IoBackend> make_uring_backend();

// The back end that OVERSPILL_IO names; by default io_uring where it works, else threads.
std::unique_ptr<IoBackend> select_io_backend();

// Buffered if OVERSPILL_IO says so.
Caching select_caching();

}  // namespace overspill
