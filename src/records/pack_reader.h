#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/processors.h"
#include "io/disk_queue.h"
#include "memory/staging_buffers.h"
#include "records/record_reader.h"
#include "records/tables.h"

namespace overspill {

// Reads neurons from a pack: many at a time, neighbours as one, and each against its checksum.
class PackReader final : public RecordReader {
 public:
  // `table` has a pack, which `file` holds. It must outlive the reader. Throws FormatError if the
  // file is too short, and BudgetError if a record is too large for the staging buffers.
  PackReader(Processors& processors, DiskQueue& disk, StagingBuffers& staging,
             std::shared_ptr<File> file, const std::string& name, std::size_t records,
             const PackedNeurons& pack);

  // One like it, for slots that are in RAM although there is a GPU.
  [[nodiscard]] std::shared_ptr<PackReader> into_ram() const;

  void read(std::vector<Target> targets, Arrived arrived) override;

 private:
  struct Stretch {
    std::uint64_t offset = 0;
    std::size_t bytes = 0;
  };
  // What one staging buffer takes: its stretches end to end, and where each target is in it.
  struct Load {
    std::vector<Stretch> stretches;
    std::vector<Target> targets;
    std::vector<std::size_t> positions;
    std::size_t bytes = 0;
  };

  [[nodiscard]] std::vector<Load> divide(const std::vector<Target>& targets) const;
  void start(const std::shared_ptr<const Load>& load, std::byte* buffer, const Done& done);
  void verify(const Load& load, const std::byte* buffer) const;
  void deliver(const Load& load, const std::byte* buffer, Done done);

  Processors& processors_;
  DiskQueue& disk_;
  StagingBuffers& staging_;
  std::shared_ptr<File> file_;
  const std::string& name_;
  const PackedNeurons& pack_;
  std::size_t longest_read_bytes_;
  bool fills_gpu_ = processors_.gpu() != nullptr;
};

}  // namespace overspill
