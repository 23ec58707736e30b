#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "base/done.h"

namespace overspill {

// A resource whose work shows as one group of rows in the timeline.
enum class Lane : std::uint8_t {
  kCompute,
  kStall,
  kToDevice,
  kFromDevice,
  kDiskRead,
  kDiskWrite,
  kUpdate,
};
inline constexpr std::size_t kLaneCount = 7;

enum class StallCause : std::uint8_t { kDiskRead, kDiskWrite, kLink, kHostUpdate, kUnpredicted };
inline constexpr std::array<const char*, 5> kStallNames{"disk_read", "disk_write", "link",
                                                        "host_update", "unpredicted_fetch"};

// On a monotonic clock.
double now_seconds();

struct Span {
  Lane lane = Lane::kCompute;
  std::string name;
  double start = 0;
  double end = 0;
  std::uint64_t bytes = 0;
};

// Counters that are always on, and a timeline that is recorded on request. Thread-safe.
class Recorder {
 public:
  // Counts `lane` as busy from now until the returned callback, which calls `done`, is called.
  Done track(Lane lane, std::string_view name, std::size_t bytes, Done done);
  void add_stall(StallCause cause, std::string_view name, double start, double end);
  void add_compute(std::string_view name, double start, double end);

  [[nodiscard]] std::uint64_t moved_bytes(Lane lane) const;
  // The time for which the lane has had any work outstanding.
  [[nodiscard]] double busy_seconds(Lane lane) const;
  [[nodiscard]] double stall_seconds(StallCause cause) const;

  void start_timeline();
  [[nodiscard]] bool recording() const;
  std::vector<Span> stop_timeline();

 private:
  struct Totals {
    std::uint64_t bytes = 0;
    std::size_t outstanding = 0;
    double busy_since = 0;
    double busy_seconds = 0;
  };

  mutable std::mutex mutex_;
  std::array<Totals, kLaneCount> lanes_{};
  std::array<double, kStallNames.size()> stalls_{};
  bool recording_ = false;
  std::vector<Span> spans_;
};

}  // namespace overspill
