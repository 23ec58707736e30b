#include "store/stall_meter.h"

#include <algorithm>
#include <limits>
#include <utility>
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

StallMeter::StallMeter(Processors& processors, Stream stream)
    : recorder_(processors.recorder()),
      before_(recorder_.counters()),
      idle_from_(std::make_shared<std::atomic<double>>(std::numeric_limits<double>::infinity())) {
  processors.fence(stream,
                   [idle = idle_from_](const std::exception_ptr&) { *idle = now_seconds(); });
}

void StallMeter::charge(Reason reason, std::string_view name) {
  const double start = std::max(before_.seconds, idle_from_->load());
  const Counters now = recorder_.counters();
  if (now.seconds > start) {
    // If none was busy meanwhile, the one that the job uses most is the likeliest.
    const Lane busiest = std::ranges::max(suspects(reason), {}, [&](Lane lane) {
      return std::pair(now[lane].busy_seconds - before_[lane].busy_seconds, now[lane].busy_seconds);
    });
    const bool unpredicted = reason == Reason::kUnpredictedLoad;
    recorder_.add_stall(unpredicted ? StallCause::kUnpredicted : cause_of(busiest),
                        reason == Reason::kUpdate, name, start, now.seconds);
  }
  before_ = now;
}

}  // namespace overspill
