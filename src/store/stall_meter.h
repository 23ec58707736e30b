#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "device/processors.h"

namespace overspill {

// Times one wait of the computing thread, and blames it on the resource that was busiest meanwhile.
// A GPU works through its queue while that thread waits, so only the time after that counts.
class StallMeter {
 public:
  enum class Reason : std::uint8_t { kUpdate, kLoad, kUnpredictedLoad, kRoom };

  // The wait starts now.
  StallMeter(Processors& processors, Stream stream);

  // Accounts for the time since the start, or since the last call.
  void charge(Reason reason, std::string_view name);

 private:
  Recorder& recorder_;
  Counters before_;
  std::shared_ptr<std::atomic<double>> idle_from_;
};

}  // namespace overspill
