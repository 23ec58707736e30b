#include "io/folders.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/system.h"
#include "io/file.h"
#include "overspill/error.h"

namespace overspill {

void throw_unwritable(const std::filesystem::path& folder, int code) {
  throw StorageError("cannot write to " + folder.string() + ": " + describe_errno(code));
}

std::filesystem::path absolute_path(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::path found = std::filesystem::absolute(path, error);
  if (error) throw_unwritable(path, error.value());
  return found;
}

void sync_path(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw_unwritable(path, errno);
  const File file(descriptor, path);
  // Some network file systems cannot sync a folder, and commit each change as it is made.
  if (fsync(descriptor) != 0 && errno != EINVAL) file.fail("sync", errno);
}

void make_folders(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (std::filesystem::is_directory(folder, ignored)) return;
  make_folders(folder.parent_path());
  if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) throw_unwritable(folder, errno);
  sync_path(folder.parent_path());
}

}  // namespace overspill
