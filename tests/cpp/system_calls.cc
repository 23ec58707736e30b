#include "system_calls.h"

#include <linux/fs.h>
#include <sys/types.h>

#include <cerrno>
#include <mutex>
#include <utility>

namespace overspill {
namespace {

std::mutex hook_mutex;
std::function<int(SystemCall&)> current_hook;

template <typename Real>
auto intercept(SystemCall call, const Real& real) -> decltype(real(call)) {
  std::unique_lock lock(hook_mutex);
  const int code = current_hook ? current_hook(call) : 0;
  lock.unlock();
  if (code == 0) return real(call);
  errno = code;
  return -1;
}

}  // namespace

Interception::Interception(std::function<int(SystemCall&)> hook) {
  const std::scoped_lock lock(hook_mutex);
  current_hook = std::move(hook);
}

Interception::~Interception() {
  const std::scoped_lock lock(hook_mutex);
  current_hook = nullptr;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

ssize_t __real_pread(int, void*, size_t, off_t);
ssize_t __real_pwrite(int, const void*, size_t, off_t);
int __real_fallocate(int, int, off_t, off_t);
int __real_fsync(int);
int __real_ioctl(int, unsigned long, void*);
int __real_access(const char*, int);
int __real_linkat(int, const char*, int, const char*, int);
int __real_rename(const char*, const char*);
int __real_symlink(const char*, const char*);
int __real_unlink(const char*);

ssize_t __wrap_pread(int file, void* data, size_t bytes, off_t offset) {
  return intercept({"pread", file, static_cast<std::uint64_t>(offset), bytes},
                   [&](const auto& call) { return __real_pread(file, data, call.bytes, offset); });
}

ssize_t __wrap_pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return intercept({"pwrite", file, static_cast<std::uint64_t>(offset), bytes},
                   [&](const auto& call) { return __real_pwrite(file, data, call.bytes, offset); });
}

int __wrap_fallocate(int file, int mode, off_t offset, off_t bytes) {
  return intercept({"fallocate", file},
                   [&](const auto&) { return __real_fallocate(file, mode, offset, bytes); });
}

int __wrap_fsync(int file) {
  return intercept({"fsync", file}, [&](const auto&) { return __real_fsync(file); });
}

// Plays a file system that has flags, whichever is there.
int __wrap_ioctl(int file, unsigned long request, void* data) {
  if (request == FS_IOC_GETFLAGS) return 0;
  if (request != FS_IOC_SETFLAGS) return __real_ioctl(file, request, data);
  return intercept(
      {.name = "set_flags", .descriptor = file, .file_flags = *static_cast<int*>(data)},
      [&](const auto&) { return __real_ioctl(file, request, data); });
}

int __wrap_access(const char* path, int mode) {
  return intercept({"access"}, [&](const auto&) { return __real_access(path, mode); });
}

int __wrap_linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  return intercept({"linkat"}, [&](const auto&) {
    return __real_linkat(from_folder, from, to_folder, to, flags);
  });
}

int __wrap_rename(const char* from, const char* to) {
  return intercept({"rename"}, [&](const auto&) { return __real_rename(from, to); });
}

int __wrap_symlink(const char* target, const char* path) {
  return intercept({"symlink"}, [&](const auto&) { return __real_symlink(target, path); });
}

int __wrap_unlink(const char* path) {
  return intercept({"unlink"}, [&](const auto&) { return __real_unlink(path); });
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace overspill
