#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "io/file.h"

namespace overspill {

// Files that enter a folder all at once, or not at all. Throws StorageError.
//
// No system call replaces several files, and the folder cannot be swapped: it may be a mount point
// or someone's working directory. So each name first becomes a symbolic link that reaches its old
// contents through one more link, `current`. One rename turns that to the new contents, and the
// files then take their links' places. Any reader sees the old set or the new at every moment.
//
// Where the file system has no links, the old files leave before the new ones come, and configs are
// the first out and the last in. A kill then leaves no model there until `recover`, but never a
// mix.
class PendingFolder {
 public:
  // Makes `folder`, waits for any other save to it, and recovers from one that was killed.
  explicit PendingFolder(const std::filesystem::path& folder);
  PendingFolder(const PendingFolder&) = delete;
  PendingFolder& operator=(const PendingFolder&) = delete;
  ~PendingFolder();

  // An empty folder, for the caller to fill. It may be given subfolders.
  [[nodiscard]] std::filesystem::path path() const { return work_ / "new"; }
  // The files named in `superseded` vanish at the same moment. Once it returns, the change survives
  // a power loss.
  void publish(const std::vector<std::string>& superseded);

  // Finishes or undoes what a killed save began, unless the folder is not ours to write.
  static void recover(const std::filesystem::path& folder);

 private:
  using Names = std::set<std::filesystem::path>;  // Relative to the folder.

  void lock();
  [[nodiscard]] std::filesystem::path link_target(const std::filesystem::path& name) const;
  void point(const std::filesystem::path& link, const std::filesystem::path& target) const;
  [[nodiscard]] bool keep_by_links(const Names& names) const;
  void settle() const;

  std::filesystem::path folder_;
  std::filesystem::path work_;
  std::unique_ptr<File> lock_;
};

}  // namespace overspill
