#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/bytes.h"
#include "base/types.h"
#include "io/pending_file.h"

namespace overspill {

// The file's layout is in docs/formats.md. The manifest is the caller's, and opaque here.
inline constexpr std::uint32_t kCheckpointVersion = 1;
inline constexpr std::size_t kLongestManifestBytes = 100'000'000;

// Replaces the checkpoint at `path` when it is committed, and leaves no trace otherwise.
// Throws StorageError.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(const std::string& path);

  [[nodiscard]] const File& file() const { return pending_.file(); }
  // Reserves whole pages after those reserved so far, and returns their offset.
  std::uint64_t extend(std::uint64_t bytes);
  // Call it once every reserved page has been written.
  void commit(const std::string& manifest);

 private:
  PendingFile pending_;
  std::uint64_t end_ = kPageBytes;
};

// Throws FormatError if the header or manifest is damaged or too new, and StorageError.
class CheckpointReader {
 public:
  explicit CheckpointReader(const std::string& path);

  [[nodiscard]] const File& file() const { return *file_; }
  [[nodiscard]] const std::string& manifest() const { return manifest_; }
  // Throws unless the section is whole pages between the header and the manifest.
  void check_bounds(const Section& section, const std::string& name) const;
  [[noreturn]] void throw_damaged(const std::string& cause) const;

 private:
  std::shared_ptr<File> file_;
  std::string manifest_;
  std::uint64_t data_end_ = 0;
};

}  // namespace overspill
