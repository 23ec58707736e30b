// What the counters that are always on cost, for tests/long/diagnosis.py.

#include <map>
#include <string>

#include "bindings.h"
#include "store/stall_meter.h"

namespace overspill::bindings {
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
std::map<std::string, double> counter_costs(std::optional<int> gpu) {
  Hardware hardware = Hardware::detect(gpu);
  Processors processors(std::move(hardware.gpu), *hardware.kernels, 1);
  StallMeter waiting(processors, 0);
  const auto lease = [&] { StallMeter(processors, 0).charge(StallMeter::Reason::kLoad, "weight"); };
  const auto request = [&] {
    processors.recorder().track(Lane::kDiskRead, "weight", 1,
                                [](const std::exception_ptr&) {})(nullptr);
    waiting.charge(StallMeter::Reason::kLoad, "weight");
  };
  return {{"lease", seconds_for_each(processors, lease)},
          {"request", seconds_for_each(processors, request)}};
}

}  // namespace

void bind_counter_costs(nb::module_& module) {
  module.def("counter_costs", counter_costs, nb::arg().none(), NoGil());
}

}  // namespace overspill::bindings
