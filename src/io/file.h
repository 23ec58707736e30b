#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace overspill {

enum class Caching : std::uint8_t { kDirectIfPossible, kBuffered };

// An open file. Its descriptor is closed in forked children, so they keep no scratch space alive.
class File {
 public:
  // Opens for reading only, and notes its size and time for `check_unchanged`. Throws StorageError.
  static std::shared_ptr<File> open(const std::string& path, Caching caching);
  // Makes `folder` if needed, and in it a file with no name, which vanishes when it is closed.
  static std::shared_ptr<File> create_unnamed(const std::string& folder, Caching caching);

  File(int descriptor, std::string label);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  // How messages refer to the file.
  [[nodiscard]] const std::string& label() const { return label_; }
  [[nodiscard]] bool direct() const { return direct_; }
  [[nodiscard]] std::uint64_t size_bytes() const;
  [[nodiscard]] std::uint64_t free_bytes() const;
  // The same for files that draw on the same free space.
  [[nodiscard]] std::string volume() const;
  [[nodiscard]] bool is_in_memory() const;

  // Switches to direct I/O if the file system allows it, and back.
  void try_direct();
  void use_page_cache();
  // Throws FormatError if a file from `open` has been written since.
  void check_unchanged() const;

  // Grows the file, reserving the space where the file system can. Throws StorageError.
  void reserve(std::uint64_t offset, std::uint64_t bytes) const;
  // Blocking, for buffered files. Throws StorageError.
  void read(std::byte* data, std::size_t bytes, std::uint64_t offset) const;
  void write(const std::byte* data, std::size_t bytes, std::uint64_t offset) const;
  // Takes a range out of the page cache, which no budget covers. Returns 0 or an errno value.
  [[nodiscard]] int drop_cache(std::uint64_t offset, std::size_t bytes, bool written) const;

  // Throws a StorageError saying that `action` failed with errno value `code`.
  [[noreturn]] void fail(const std::string& action, int code) const;

 private:
  using Stamp =
      std::array<std::int64_t, 3>;  // Size, and seconds and nanoseconds of the last write.
  [[nodiscard]] Stamp stamp() const;

  int descriptor_;
  std::string label_;
  bool direct_ = false;
  bool is_scratch_ = false;
  std::optional<Stamp> stamp_when_opened_;
};

}  // namespace overspill
