#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string_view>

#include "device/machine.h"

namespace overspill {

// Times one wait of the computing thread, and blames it on the resource that was busiest meanwhile.
// A GPU works through its queue while that thread waits, so only the time after that counts.
class StallMeter {
 public:
  enum class Reason : std::uint8_t { kUpdate, kLoad, kUnpredictedLoad, kRoom };

  // The wait starts now.
  StallMeter(Machine& machine, Stream stream);

  // Accounts for the time since the start, or since the last call.
  void charge(Reason reason, std::string_view name);

 private:
  using Busy = std::array<double, kLaneCount>;
  [[nodiscard]] Busy busy_now() const;

  Recorder& recorder_;
  double since_;
  Busy busy_;
  std::shared_ptr<std::atomic<double>> idle_from_;
};

}  // namespace overspill
