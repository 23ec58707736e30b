#pragma once

#include <cstddef>
#include <string>

#include "trace/diagnosis.h"

namespace overspill {

// Decides when a run has shown enough to be warned that it is losing time. Its first pass and its
// first two steps are left out, and so are short runs and toy models. Not thread-safe.
class Watch {
 public:
  // Takes the counters at each pass and step. Returns whether the run is worth examining now.
  bool observe(const Counters& now);
  // From the end of the warm-up to the last observation.
  [[nodiscard]] const Counters& settled() const { return settled_; }
  // The warning for `run`, whose counters are the settled ones, or "". It gives one at most.
  std::string warning(const Evidence& run);

 private:
  Counters warm_;
  Counters settled_;
  std::size_t observations_ = 0;
  std::size_t observations_when_warm_ = 0;
  double stalled_when_examined_ = 0;
  bool has_warned_ = false;
};

}  // namespace overspill
