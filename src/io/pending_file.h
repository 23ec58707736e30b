#pragma once

#include <filesystem>
#include <memory>

#include "io/file.h"

namespace overspill {

// A file that takes the place of `path` all at once, or not at all. Throws StorageError.
//
// It has no name until then, so a kill leaves nothing. Where the file system cannot do that, it has
// a temporary one, and the next save to `path` removes what a kill left.
class PendingFile {
 public:
  // Makes the folders that `path` needs.
  explicit PendingFile(const std::filesystem::path& path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  [[nodiscard]] File& file() const { return *file_; }
  // Once it returns, the file survives a power loss.
  void publish();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  bool has_temporary_name_ = false;
  std::unique_ptr<File> file_;
};

}  // namespace overspill
