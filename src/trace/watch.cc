#include "trace/watch.h"

#include <algorithm>

#include "base/bytes.h"

namespace overspill {
namespace {

// Stalls that a run must have had before each examination.
constexpr double kPatienceSeconds = 5;
// The second still waits for homes that were chosen after the first.
constexpr std::size_t kWarmUpSteps = 2;
// More passes than a search for the batch size takes.
constexpr std::size_t kLeastPasses = 8;
constexpr std::size_t kLeastSteps = 2;
// Below this, time goes to the latency of small requests, and the budgets are surely an experiment.
constexpr std::size_t kLeastSpilledBytes = 64 * kMiB;

}  // namespace

bool Watch::observe(const Counters& now) {
  if (++observations_ <= 2 || (warm_.steps < kWarmUpSteps && now.steps > warm_.steps)) {
    warm_ = now;
    observations_when_warm_ = observations_;
    stalled_when_examined_ = 0;
  }
  settled_ = now.since(warm_);
  const double stalled = settled_.stall_seconds();
  const bool has_repeated =
      settled_.steps >= kLeastSteps || observations_ - observations_when_warm_ >= kLeastPasses;
  if (has_warned_ || !has_repeated || stalled < stalled_when_examined_ + kPatienceSeconds ||
      stalled <= kWarningFraction * settled_.seconds) {
    return false;
  }
  stalled_when_examined_ = stalled;
  return true;
}

std::string Watch::warning(const Evidence& run) {
  // State that is only updated on the host has spilled too. It takes eight bytes an element or
  // more.
  const std::uint64_t state_bytes =
      8 * run.counters.updated_on_host / std::max<std::uint64_t>(run.counters.steps, 1);
  const std::uint64_t spilled =
      std::max({run.gpu.spilled_bytes, run.ram.spilled_bytes, state_bytes});
  if (has_warned_ || spilled < kLeastSpilledBytes) return "";
  std::string text = avoidable_loss(run);
  has_warned_ = !text.empty();
  return text;
}

}  // namespace overspill
