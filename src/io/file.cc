#include "io/file.h"

#include <fcntl.h>
#include <linux/btrfs.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

#include "base/bytes.h"
#include "base/system.h"
#include "overspill/error.h"

namespace overspill {
namespace {

class OpenDescriptors {
 public:
  // Never destroyed: files can outlive static destruction.
  static OpenDescriptors& instance() {
    static auto* const descriptors = new OpenDescriptors();
    return *descriptors;
  }

  void add(int descriptor) {
    const std::scoped_lock lock(mutex_);
    open_.insert(descriptor);
  }

  void close(int descriptor) {
    const std::scoped_lock lock(mutex_);
    if (open_.erase(descriptor) > 0) ::close(descriptor);
  }

 private:
  OpenDescriptors() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     for (const int descriptor : instance().open_) ::close(descriptor);
                     instance().open_.clear();
                     instance().mutex_.unlock();
                   });
  }

  std::mutex mutex_;
  std::set<int> open_;
};

int open_unnamed(const std::string& folder) {
  int descriptor = ::open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor >= 0 || (errno != EOPNOTSUPP && errno != EISDIR && errno != EINVAL)) {
    return descriptor;
  }
  std::string path = folder + "/overspill-XXXXXX";
  descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor >= 0) unlink(path.c_str());
  return descriptor;
}

// On btrfs a rewrite would otherwise need new space, which `reserve` does not cover. The flag is
// taken only by an empty file, and file systems that do not know it refuse it.
void rewrite_in_place(int descriptor) {
  int flags = 0;
  if (ioctl(descriptor, FS_IOC_GETFLAGS, &flags) != 0) return;
  flags = (flags | FS_NOCOW_FL) & ~(FS_COMPR_FL | FS_NOCOMP_FL);
  ioctl(descriptor, FS_IOC_SETFLAGS, &flags);
}

struct statfs file_system(const File& file) {
  struct statfs status {};
  if (fstatfs(file.descriptor(), &status) != 0) file.fail("inspect", errno);
  return status;
}

}  // namespace

std::shared_ptr<File> File::open(const std::string& path, Caching caching) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw StorageError("cannot open " + path + ": " + describe_errno(errno));
  auto file = std::make_shared<File>(descriptor, path);
  file->stamp_when_opened_ = file->stamp();
  if (caching == Caching::kDirectIfPossible) file->try_direct();
  return file;
}

std::shared_ptr<File> File::create_unnamed(const std::string& folder, Caching caching) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  const int descriptor = error ? -1 : open_unnamed(folder);
  if (descriptor < 0) {
    throw StorageError("cannot write to the scratch folder " + folder + ": " +
                       (error ? error.message() : describe_errno(errno)) +
                       ". Set disk to a writable folder on a fast drive.");
  }
  auto file = std::make_shared<File>(descriptor, "scratch in " + folder);
  file->is_scratch_ = true;
  rewrite_in_place(descriptor);
  if (caching == Caching::kDirectIfPossible) {
    file->reserve(0, 2 * kPageBytes);
    file->try_direct();
  }
  return file;
}

File::File(int descriptor, std::string label) : descriptor_(descriptor), label_(std::move(label)) {
  OpenDescriptors::instance().add(descriptor);
}

File::~File() { OpenDescriptors::instance().close(descriptor_); }

// Some file systems take the flag and then refuse page-aligned transfers, so one is tried.
void File::try_direct() {
  const int flags = fcntl(descriptor_, F_GETFL);
  if (fcntl(descriptor_, F_SETFL, flags | O_DIRECT) != 0) return;
  alignas(kPageBytes) std::array<std::byte, kPageBytes> page{};
  direct_ = pread(descriptor_, page.data(), page.size(), kPageBytes) >= 0;
  if (!direct_) fcntl(descriptor_, F_SETFL, flags);
}

void File::use_page_cache() {
  if (fcntl(descriptor_, F_SETFL, fcntl(descriptor_, F_GETFL) & ~O_DIRECT) != 0)
    fail("write", errno);
  direct_ = false;
}

File::Stamp File::stamp() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail("inspect", errno);
  return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void File::check_unchanged() const {
  if (!stamp_when_opened_ || stamp() == stamp_when_opened_) return;
  throw FormatError(label_ +
                    " was changed while it was in use. Leave it as it is during a run, and load "
                    "the model again.");
}

std::uint64_t File::size_bytes() const { return stamp().front(); }

std::uint64_t File::free_bytes() const {
  const auto status = file_system(*this);
  return status.f_bavail * status.f_bsize;
}

std::string File::volume() const {
  // Each subvolume of btrfs has a device number of its own.
  btrfs_ioctl_fs_info_args btrfs{};
  if (static_cast<std::uint32_t>(file_system(*this).f_type) == std::uint32_t{BTRFS_SUPER_MAGIC} &&
      ioctl(descriptor_, BTRFS_IOC_FS_INFO, &btrfs) == 0) {
    return {std::begin(btrfs.fsid), std::end(btrfs.fsid)};
  }
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail("inspect", errno);
  return std::to_string(status.st_dev);
}

bool File::is_in_memory() const {
  const auto type = static_cast<std::uint32_t>(file_system(*this).f_type);
  return type == std::uint32_t{TMPFS_MAGIC} || type == RAMFS_MAGIC;
}

void File::reserve(std::uint64_t offset, std::uint64_t bytes) const {
  int result = 0;
  do {
    result = fallocate(descriptor_, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes));
  } while (result != 0 && errno == EINTR);
  if (result != 0 && errno == EOPNOTSUPP) {
    if (size_bytes() >= offset + bytes) return;
    result = ftruncate(descriptor_, static_cast<off_t>(offset + bytes));
  }
  if (result != 0) fail("reserve " + format_bytes(bytes) + " of", errno);
}

void File::read(std::byte* data, std::size_t bytes, std::uint64_t offset) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, data + done, bytes - done, static_cast<off_t>(offset + done));
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      fail("read", count == 0 ? ENODATA : errno);
    }
  }
}

void File::write(const std::byte* data, std::size_t bytes, std::uint64_t offset) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count =
        pwrite(descriptor_, data + done, bytes - done, static_cast<off_t>(offset + done));
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      fail("write", count == 0 ? ENOSPC : errno);
    }
  }
}

int File::drop_cache(std::uint64_t offset, std::size_t bytes, bool written) const {
  const auto start = static_cast<off_t>(offset);
  const auto length = static_cast<off_t>(bytes);
  constexpr unsigned kFlush =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  if (written && sync_file_range(descriptor_, start, length, kFlush) != 0 &&
      (errno == EIO || errno == ENOSPC)) {
    return errno;
  }
  posix_fadvise(descriptor_, start, length, POSIX_FADV_DONTNEED);
  return 0;
}

void File::fail(const std::string& action, int code) const {
  const bool full = code == ENOSPC || code == EDQUOT || code == EFBIG;
  const std::string larger =
      is_scratch_ ? "set disk to a folder on a larger drive." : "use a larger drive.";
  throw StorageError("cannot " + action + " " + label_ + ": " + describe_errno(code) +
                     (full ? ". Free some space, or " + larger : ". Check the drive."));
}

}  // namespace overspill
