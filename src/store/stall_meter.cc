#include "store/stall_meter.h"

#include <algorithm>
#include <limits>
#include <vector>

namespace overspill {
namespace {

using Reason = StallMeter::Reason;

std::vector<Lane> suspects(Reason reason) {
  if (reason == Reason::kUpdate) return {Lane::kUpdate, Lane::kDiskRead, Lane::kDiskWrite};
  if (reason == Reason::kRoom) {
    return {Lane::kDiskWrite, Lane::kFromDevice, Lane::kDiskRead, Lane::kToDevice, Lane::kUpdate};
  }
  return {Lane::kDiskRead, Lane::kToDevice};
}

StallCause cause_of(Lane lane) {
  if (lane == Lane::kUpdate) return StallCause::kHostUpdate;
  if (lane == Lane::kDiskRead) return StallCause::kDiskRead;
  return lane == Lane::kDiskWrite ? StallCause::kDiskWrite : StallCause::kLink;
}

}  // namespace

StallMeter::StallMeter(Machine& machine, Stream stream)
    : recorder_(machine.recorder()),
      since_(now_seconds()),
      busy_(busy_now()),
      idle_from_(std::make_shared<std::atomic<double>>(std::numeric_limits<double>::infinity())) {
  machine.fence(stream, [idle = idle_from_](const std::exception_ptr&) { *idle = now_seconds(); });
}

StallMeter::Busy StallMeter::busy_now() const {
  Busy busy{};
  for (std::size_t i = 0; i < kLaneCount; ++i)
    busy[i] = recorder_.busy_seconds(static_cast<Lane>(i));
  return busy;
}

void StallMeter::charge(Reason reason, std::string_view name) {
  const double start = std::max(since_, idle_from_->load());
  const double end = now_seconds();
  const Busy busy = busy_now();
  if (end > start) {
    const Lane busiest = std::ranges::max(suspects(reason), {}, [&](Lane lane) {
      return busy[static_cast<std::size_t>(lane)] - busy_[static_cast<std::size_t>(lane)];
    });
    const bool unpredicted = reason == Reason::kUnpredictedLoad;
    recorder_.add_stall(unpredicted ? StallCause::kUnpredicted : cause_of(busiest), name, start,
                        end);
  }
  since_ = end;
  busy_ = busy;
}

}  // namespace overspill
