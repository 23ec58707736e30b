#include "store/snapshot.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <utility>

#include "base/bytes.h"
#include "io/scratch.h"
#include "memory/page_sweeper.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// A save comes after hours of work, too late to ask for another folder as scratch would.
std::shared_ptr<File> create_on_a_drive() {
  for (const std::string& folder : {default_scratch_folder(), std::string("/var/tmp")}) {
    auto file = File::create_unnamed(folder, Caching::kBuffered);
    if (!file->is_in_memory()) return file;
  }
  throw StorageError(
      "this needs a copy on a drive, but the default scratch folder " + default_scratch_folder() +
      " is held in RAM (tmpfs). Set disk, or XDG_CACHE_HOME, to a folder on a drive.");
}

}  // namespace

SnapshotWriter::SnapshotWriter(std::size_t bytes, const std::string& folder) : bytes_(bytes) {
  if (bytes <= 16 * kKiB) return;
  file_ = folder.empty() ? create_on_a_drive() : File::create_unnamed(folder, Caching::kBuffered);
}

// Written with system calls, because a full disk under a mapping is a fatal signal.
void SnapshotWriter::append(const std::byte* data, std::size_t bytes) {
  if (file_) {
    file_->write(data, bytes, written_);
  } else {
    small_.insert(small_.end(), data, data + bytes);
  }
  written_ += bytes;
}

std::shared_ptr<void> SnapshotWriter::finish() {
  if (!file_) {
    const auto owner = std::make_shared<std::vector<std::byte>>(std::move(small_));
    return {owner, owner->data()};
  }
  void* data = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_->descriptor(), 0);
  if (data == MAP_FAILED) file_->fail("map", errno);
  return swept_mapping(data, bytes_);
}

std::shared_ptr<void> move_to_snapshot(std::byte* data, std::size_t bytes,
                                       const std::string& folder) {
  SnapshotWriter writer(bytes, folder);
  writer.append(data, bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::size_t page = getpagesize();
  const std::size_t head = round_up(address, page) - address;
  madvise(data + head, round_down(saturating_sub(bytes, head), page), MADV_DONTNEED);
  return writer.finish();
}

}  // namespace overspill
