#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "io/file.h"

namespace overspill {

// Builds a private copy of some bytes, a piece at a time. Unless it is small, it is a mapping of an
// unnamed file, whose pages are given back soon after they are touched. So code that reads through
// any number of snapshots, as torch.save does, takes almost no RAM.
class SnapshotWriter {
 public:
  // With no `folder`, the file goes to a default one that is not in RAM. These throw StorageError.
  SnapshotWriter(std::size_t bytes, const std::string& folder);
  void append(const std::byte* data, std::size_t bytes);
  // After all the bytes have been appended.
  std::shared_ptr<void> finish();

 private:
  std::size_t bytes_;
  std::size_t written_ = 0;
  std::vector<std::byte> small_;
  std::shared_ptr<File> file_;
};

// Moves the caller's bytes into a snapshot, and returns their pages to the system. They are
// undefined afterwards, though the caller must still free them.
std::shared_ptr<void> move_to_snapshot(std::byte* data, std::size_t bytes,
                                       const std::string& folder);

}  // namespace overspill
