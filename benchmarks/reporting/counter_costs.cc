// What each event of the counters that are always on costs. Prints seconds as JSON, for
// counters.py. Usage: counter_costs [GPU]

#include <cstdio>
#include <optional>
#include <string>

#include "device/processors.h"
#include "store/stall_meter.h"

namespace overspill {
namespace {

template <typename Event>
double seconds_for_each(Processors& processors, const Event& event) {
  constexpr int kEvents = 10000;
  const double start = now_seconds();
  for (int i = 0; i < kEvents; ++i) event();
  const double seconds = now_seconds() - start;
  processors.synchronize(0);
  return seconds / kEvents;
}

// Seconds of the calling thread, as if every lease had to wait, and the end of every request woke
// it.
void measure(std::optional<int> gpu) {
  Hardware hardware = Hardware::detect(gpu);
  Processors processors(std::move(hardware.gpu), *hardware.kernels, 1);
  StallMeter waiting(processors, 0);
  const auto lease = [&] { StallMeter(processors, 0).charge(StallMeter::Reason::kLoad, "weight"); };
  const auto request = [&] {
    processors.recorder().track(Lane::kDiskRead, "weight", 1,
                                [](const std::exception_ptr&) {})(nullptr);
    waiting.charge(StallMeter::Reason::kLoad, "weight");
  };
  std::printf(R"({"lease": %g, "request": %g})", seconds_for_each(processors, lease),
              seconds_for_each(processors, request));
}

}  // namespace
}  // namespace overspill

int main(int argc, char** argv) try {
  overspill::measure(argc > 1 ? std::optional(std::stoi(argv[1])) : std::nullopt);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
