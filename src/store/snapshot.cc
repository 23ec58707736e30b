#include "store/snapshot.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/bytes.h"
#include "io/file.h"

namespace overspill {

std::shared_ptr<void> take_snapshot(std::size_t bytes, std::size_t step_bytes,
                                    const ReadRange& read, const std::string& folder) {
  auto buffer = std::make_shared<std::vector<std::byte>>(std::min(bytes, step_bytes));
  if (bytes <= std::min(step_bytes, 16 * kKiB)) {
    read(0, bytes, buffer->data());
    return {buffer, buffer->data()};
  }
  // Written with system calls, because a full disk under a mapping is a fatal signal.
  const auto file = File::create_unnamed(folder, Caching::kBuffered);
  for (std::size_t at = 0; at < bytes; at += step_bytes) {
    const std::size_t count = std::min(step_bytes, bytes - at);
    read(at, count, buffer->data());
    file->write(buffer->data(), count, at);
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                    file->descriptor(), 0);
  if (data == MAP_FAILED) file->fail("map", errno);
  return {data, [bytes](void* mapping) { munmap(mapping, bytes); }};
}

}  // namespace overspill
