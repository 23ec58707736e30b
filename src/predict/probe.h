#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "device/processors.h"
#include "io/disk_queue.h"
#include "memory/allocator.h"

namespace overspill {

// How much a probe may spend. More gives steadier figures, and gets past caches.
struct Effort {
  double seconds = 0;  // On each rate.
  std::size_t memory_bytes = 0;
  std::size_t disk_bytes = 0;
};

// Measured figures, by their names in a machine's description.
using Figures = std::map<std::string, double>;

// Measures a machine with the engine's own allocator, kernels and transfers.
class Probe {
 public:
  Probe(Hardware hardware, const Effort& effort);

  Figures ram();
  // The link, and copies within the GPU. Throws Error without one.
  Figures gpu();
  // Scratch in `folders`, checksums included. Throws StorageError.
  Figures disk(const std::vector<std::string>& folders);
  // Bytes a second from a model's file to the compute tier. Throws StorageError.
  double file(const std::string& path);
  // Bytes a second, by the size of a read. Filled by `disk`.
  [[nodiscard]] const std::map<std::size_t, double>& random_reads() const { return random_reads_; }
  // What the measurements so far have used, under the names that a report has.
  [[nodiscard]] const std::map<std::string, std::string>& features() const { return features_; }

 private:
  template <typename Work>
  double rate_of(const Work& work) const;
  double update_once(element::MomentsType moments = element::MomentsType::kLong);
  template <typename Traffic>
  double host_seconds_per_byte(const Traffic& traffic);

  Effort effort_;
  Caching caching_;
  DiskQueue disk_;
  Processors processors_;
  Allocator allocator_;
  Allocation state_;
  std::map<std::size_t, double> random_reads_;
  std::map<std::string, std::string> features_;
};

// What scratch in `folders`, or in the default one, could hold. It creates nothing.
std::uint64_t free_scratch_bytes(const std::vector<std::string>& folders);

}  // namespace overspill
