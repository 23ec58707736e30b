#include "io/pending_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <ranges>

#include "io/folders.h"
#include "overspill/error.h"

namespace overspill {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWorkFolder = ".overspill-save";

// Of a link itself, not of what it leads to.
fs::file_type type_of(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type();
}

bool is_there(const fs::path& path) { return type_of(path) != fs::file_type::not_found; }

void move_entry(const fs::path& from, const fs::path& to) {
  make_folders(to.parent_path());
  if (std::rename(from.c_str(), to.c_str()) != 0) throw_unwritable(to, errno);
}

void remove_tree(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) throw_unwritable(path, error.value());
}

std::set<fs::path> files_under(const fs::path& root) {
  std::set<fs::path> names;
  if (type_of(root) != fs::file_type::directory) return names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(root, error), end; !error && entry != end;
       entry.increment(error)) {
    if (type_of(*entry) != fs::file_type::directory) {
      names.insert(entry->path().lexically_relative(root));
    }
  }
  if (error) throw_unwritable(root, error.value());
  return names;
}

// Syncs the folders that hold `names` under `root`.
void sync_names(const fs::path& root, const std::set<fs::path>& names) {
  std::set<fs::path> parents{root};
  for (const fs::path& name : names) parents.insert((root / name).parent_path());
  for (const fs::path& parent : parents) {
    if (is_there(parent)) sync_path(parent);
  }
}

// Readers know a model or an adapter by its config, so it must be there only when all else is.
std::vector<fs::path> with_configs_last(const std::set<fs::path>& names) {
  std::vector<fs::path> ordered(names.begin(), names.end());
  std::ranges::partition(ordered, [](const fs::path& name) {
    return name.filename() != "config.json" && name.filename() != "adapter_config.json";
  });
  return ordered;
}

}  // namespace

PendingFolder::PendingFolder(const fs::path& folder)
    : folder_(absolute_path(folder)), work_(folder_ / kWorkFolder) {
  make_folders(folder_);
  lock();
  settle();
  make_folders(path());
}

PendingFolder::~PendingFolder() {
  try {
    settle();
  } catch (const std::exception&) {
    return;  // What is left reads as a whole save, and the next save tries again.
  }
  unlink((work_ / "lock").c_str());
  lock_.reset();  // On NFS, a file that is open keeps its folder from being removed.
  rmdir(work_.c_str());
}

void PendingFolder::recover(const fs::path& folder) {
  const fs::path work = folder / kWorkFolder;
  const bool has_moved_files = type_of(work / "current") == fs::file_type::directory ||
                               (is_there(work / "old") && !is_there(work / "current"));
  if (has_moved_files && access(work.c_str(), W_OK) == 0) const PendingFolder pending(folder);
}

void PendingFolder::lock() {
  const fs::path path = work_ / "lock";
  // The save that was waited for removes the lock, and its folder, as it ends.
  while (true) {
    if (mkdir(work_.c_str(), 0777) != 0 && errno != EEXIST) throw_unwritable(folder_, errno);
    const int descriptor = ::open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0666);
    if (descriptor < 0 && errno == ENOENT && !is_there(work_)) continue;
    if (descriptor < 0) throw_unwritable(folder_, errno);
    lock_ = std::make_unique<File>(descriptor, path);
    if (flock(descriptor, LOCK_EX) != 0) {
      if (errno == EINTR) throw_unwritable(folder_, errno);
      break;  // This file system has no locks.
    }
    struct stat held {};
    struct stat named {};
    if (fstat(descriptor, &held) != 0) lock_->fail("inspect", errno);
    if (stat(path.c_str(), &named) == 0 && named.st_ino == held.st_ino) break;
  }
  sync_path(folder_);
}

fs::path PendingFolder::link_target(const fs::path& name) const {
  std::error_code error;  // A subfolder may itself be a link.
  const fs::path work = fs::relative(work_, (folder_ / name).parent_path(), error);
  return work / "current" / name;
}

void PendingFolder::point(const fs::path& link, const fs::path& target) const {
  const fs::path temporary = work_ / "link";
  if (symlink(target.c_str(), temporary.c_str()) != 0) throw_unwritable(link, errno);
  move_entry(temporary, link);
}

bool PendingFolder::keep_by_links(const Names& names) const {
  for (const fs::path& name : names) {
    const fs::path from = folder_ / name;
    const fs::path to = work_ / "old" / name;
    std::error_code error;
    if (!fs::exists(from, error)) continue;
    make_folders(to.parent_path());
    // A relative link, as the hub's cache has, would lead elsewhere from another folder.
    const int failed = type_of(from) == fs::file_type::symlink
                           ? symlink(fs::canonical(from, error).c_str(), to.c_str())
                           : linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), 0);
    if (failed != 0) return false;
  }
  return symlink("old", (work_ / "current").c_str()) == 0;
}

void PendingFolder::publish(const std::vector<std::string>& superseded) {
  Names names = files_under(path());
  for (const fs::path& name : names) sync_path(path() / name);
  sync_names(path(), names);
  names.insert(superseded.begin(), superseded.end());
  for (const fs::path& name : names) {
    std::error_code ignored;
    if (fs::is_directory(folder_ / name, ignored)) throw_unwritable(folder_ / name, EISDIR);
    make_folders((folder_ / name).parent_path());
  }

  const fs::path old = work_ / "old";
  const bool has_links = keep_by_links(names);
  if (has_links) {
    sync_names(old, names);
    sync_path(work_);
    for (const fs::path& name : names) point(folder_ / name, link_target(name));
  } else {
    remove_tree(old);
    const std::vector<fs::path> ordered = with_configs_last(names);
    for (const fs::path& name : std::views::reverse(ordered)) {
      if (is_there(folder_ / name)) move_entry(folder_ / name, old / name);
    }
    sync_names(old, names);
  }
  sync_names(folder_, names);
  has_links ? point(work_ / "current", "new") : move_entry(path(), work_ / "current");
  sync_path(work_);
  settle();
}

// Whatever `current` leads to is the folder's true contents. Until it exists, the old files are.
void PendingFolder::settle() const {
  const fs::path kept = work_ / (is_there(work_ / "current") ? "current" : "old");
  Names names;
  for (const char* side : {"old", "new", "current"}) names.merge(files_under(work_ / side));
  for (const fs::path& name : with_configs_last(names)) {
    const fs::path file = folder_ / name;
    std::error_code ignored;
    const bool is_our_link = fs::read_symlink(file, ignored) == link_target(name);
    if (is_there(kept / name) && (is_our_link || !is_there(file))) {
      move_entry(kept / name, file);
    } else if (is_our_link && unlink(file.c_str()) != 0) {
      throw_unwritable(file, errno);
    }
  }
  sync_names(folder_, names);
  // The old files go for good before `current` does, or they would be taken for the true ones.
  remove_tree(work_ / "old");
  sync_path(work_);
  for (const char* rest : {"new", "link", "current"}) remove_tree(work_ / rest);
}

}  // namespace overspill
