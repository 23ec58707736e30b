#include "checkpoint/checkpoint_file.h"

#include <array>
#include <span>
#include <utility>

#include "base/bytes.h"
#include "base/checksum.h"
#include "io/backend.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr std::array<char, 8> kMagic{'O', 'V', 'S', 'P', 'C', 'K', 'P', 'T'};

struct Header {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kCheckpointVersion;
  std::uint32_t manifest_checksum = 0;
  std::uint64_t manifest_offset = 0;
  std::uint64_t manifest_bytes = 0;
  std::array<std::byte, kPageBytes - 36> unused{};
  std::uint32_t own_checksum = 0;

  [[nodiscard]] std::uint32_t expected_checksum() const {
    return checksum(std::as_bytes(std::span(this, 1)).first(kPageBytes - sizeof(own_checksum)));
  }
};
static_assert(sizeof(Header) == kPageBytes);

}  // namespace

CheckpointWriter::CheckpointWriter(const std::string& path) : pending_(path) {
  if (select_caching() == Caching::kDirectIfPossible) pending_.file().try_direct();
}

std::uint64_t CheckpointWriter::extend(std::uint64_t bytes) {
  if (bytes > 0) pending_.file().reserve(end_, bytes);
  return std::exchange(end_, end_ + bytes);
}

void CheckpointWriter::commit(const std::string& manifest) {
  if (manifest.size() > kLongestManifestBytes) {
    throw Error("the manifest of " + file().label() + " would be over " +
                format_bytes(kLongestManifestBytes) + ". Pass large values as tensors.");
  }
  const auto text = std::as_bytes(std::span(manifest));
  Header header{
      .manifest_checksum = checksum(text), .manifest_offset = end_, .manifest_bytes = text.size()};
  header.own_checksum = header.expected_checksum();
  pending_.file().use_page_cache();
  file().write(text.data(), text.size(), end_);
  file().write(reinterpret_cast<const std::byte*>(&header), sizeof(header), 0);
  pending_.publish();
}

CheckpointReader::CheckpointReader(const std::string& path)
    : file_(File::open(path, Caching::kBuffered)) {
  Header header;
  const std::uint64_t size = file_->size_bytes();
  if (size < sizeof(header)) throw_damaged("it is shorter than its header");
  file_->read(reinterpret_cast<std::byte*>(&header), sizeof(header), 0);
  if (header.magic != kMagic) throw_damaged("it does not start as an overspill checkpoint does");
  if (header.version > kCheckpointVersion) {
    const bool is_intact = header.own_checksum == header.expected_checksum();
    throw FormatError(path + (is_intact ? "" : " is damaged, or") + " has format version " +
                      std::to_string(header.version) + ", and this overspill reads up to version " +
                      std::to_string(kCheckpointVersion) + ". Upgrade overspill.");
  }
  if (header.own_checksum != header.expected_checksum()) {
    throw_damaged("its header fails its checksum");
  }
  if (header.manifest_bytes > kLongestManifestBytes) {
    throw_damaged("its manifest is longer than the format allows");
  }
  if (header.manifest_offset > size || size - header.manifest_offset != header.manifest_bytes) {
    throw_damaged("it is not as long as its header says");
  }
  manifest_.resize(header.manifest_bytes);
  const auto text = std::as_writable_bytes(std::span(manifest_));
  file_->read(text.data(), text.size(), header.manifest_offset);
  if (checksum(text) != header.manifest_checksum) throw_damaged("its manifest fails its checksum");
  data_end_ = round_down(header.manifest_offset, kPageBytes);
  if (select_caching() == Caching::kDirectIfPossible) file_->try_direct();
}

void CheckpointReader::check_bounds(const Section& section, const std::string& name) const {
  if (section.offset % kPageBytes != 0 || section.offset < kPageBytes ||
      section.offset > data_end_ || section.bytes > data_end_ - section.offset) {
    throw_damaged(name + " lies outside its data");
  }
}

void CheckpointReader::throw_damaged(const std::string& cause) const {
  throw FormatError(file_->label() + " is damaged: " + cause + ". Use another checkpoint.");
}

}  // namespace overspill
