#pragma once

#include <cstdint>
#include <string>

#include "overspill/report.h"
#include "trace/recorder.h"

namespace overspill {

// A stretch of a pool's work, and its circumstances.
struct Evidence {
  struct Memory {
    std::uint64_t budget_bytes = 0;
    std::uint64_t spilled_bytes = 0;  // What would live here if the budget allowed.
    std::uint64_t whole_bytes = 0;    // A budget with which nothing would spill.
    std::uint64_t total_bytes = 0;
    std::uint64_t available_bytes = 0;  // Free, or the engine's already.
  };

  Counters counters{};
  Report::Rates ceilings{};
  bool has_gpu = false;
  bool trains = false;
  bool pinning_refused = false;
  Memory gpu{};
  Memory ram{};
  std::uint64_t window_bytes = 0;
  std::uint64_t block_bytes = 0;         // What a typical block takes of the window.
  std::uint64_t ample_window_bytes = 0;  // With this much, the next block can be on its way.
  std::uint64_t prefetching_bytes =
      0;  // A budget on the compute tier that leaves room to prefetch.
};

// Fills in the bottleneck, its cause and the advice. It reads only the report's features.
void diagnose(const Evidence& run, Report& report);

// A run that loses more than this fraction of its time to something avoidable is warned of it.
inline constexpr double kWarningFraction = 0.2;

// That warning, or "". Avoidable means by another budget, batch or setting on the same machine.
std::string avoidable_loss(const Evidence& run);

}  // namespace overspill
