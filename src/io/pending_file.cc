#include "io/pending_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <string>

#include "io/folders.h"

namespace overspill {
namespace {

namespace fs = std::filesystem;

// Killed saves of any release are found by it.
constexpr const char* kTemporaryMark = ".draft-";

// A file that is still being written is locked.
void remove_abandoned(const fs::path& path) {
  std::error_code error;
  const std::string prefix = path.filename().string() + kTemporaryMark;
  for (fs::directory_iterator entry(path.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    if (!entry->path().filename().string().starts_with(prefix)) continue;
    const int descriptor = ::open(entry->path().c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
      unlink(entry->path().c_str());
    }
    ::close(descriptor);
  }
}

}  // namespace

PendingFile::PendingFile(const fs::path& path)
    : path_(absolute_path(path)),
      temporary_(path_.string() + kTemporaryMark + std::to_string(std::random_device()())) {
  make_folders(path_.parent_path());
  remove_abandoned(path_);
  // An unnamed file can be given a name only through /proc.
  int descriptor = access("/proc/self/fd", X_OK) != 0
                       ? -1
                       : ::open(path_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    descriptor = ::open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    if (descriptor < 0) throw_unwritable(path_.parent_path(), errno);
    has_temporary_name_ = true;
  }
  file_ = std::make_unique<File>(descriptor, path_);
  flock(descriptor, LOCK_EX | LOCK_NB);
}

PendingFile::~PendingFile() {
  if (has_temporary_name_) unlink(temporary_.c_str());
}

void PendingFile::publish() {
  // A second try could succeed after the data has been lost, so there is none.
  if (fsync(file_->descriptor()) != 0) file_->fail("sync", errno);
  const std::string self = "/proc/self/fd/" + std::to_string(file_->descriptor());
  if (!has_temporary_name_ &&
      linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    file_->fail("name", errno);
  }
  has_temporary_name_ = true;
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) file_->fail("replace", errno);
  has_temporary_name_ = false;
  sync_path(path_.parent_path());
}

}  // namespace overspill
