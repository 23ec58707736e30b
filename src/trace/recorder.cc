#include "trace/recorder.h"

#include <chrono>
#include <utility>

namespace overspill {

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Done Recorder::track(Lane lane, std::string_view name, std::size_t bytes, Done done) {
  const std::scoped_lock lock(mutex_);
  Span span{lane, std::string(recording_ ? name : ""), now_seconds(), 0, bytes};
  Totals& totals = lanes_[static_cast<std::size_t>(lane)];
  if (totals.outstanding++ == 0) totals.busy_since = span.start;
  return [this, &totals, span = std::move(span), done = std::move(done)](std::exception_ptr error) {
    {
      const std::scoped_lock inner(mutex_);
      const double end = now_seconds();
      if (!error) totals.bytes += span.bytes;
      if (--totals.outstanding == 0) totals.busy_seconds += end - totals.busy_since;
      if (recording_ && !span.name.empty()) spans_.emplace_back(span).end = end;
    }
    done(std::move(error));
  };
}

void Recorder::add_stall(StallCause cause, std::string_view name, double start, double end) {
  const auto index = static_cast<std::size_t>(cause);
  const std::scoped_lock lock(mutex_);
  stalls_[index] += end - start;
  if (!recording_) return;
  spans_.push_back(
      {Lane::kStall, std::string(kStallNames[index]).append(": ").append(name), start, end, 0});
}

void Recorder::add_compute(std::string_view name, double start, double end) {
  const std::scoped_lock lock(mutex_);
  if (recording_) spans_.push_back({Lane::kCompute, std::string(name), start, end, 0});
}

std::uint64_t Recorder::moved_bytes(Lane lane) const {
  const std::scoped_lock lock(mutex_);
  return lanes_[static_cast<std::size_t>(lane)].bytes;
}

double Recorder::busy_seconds(Lane lane) const {
  const std::scoped_lock lock(mutex_);
  const Totals& totals = lanes_[static_cast<std::size_t>(lane)];
  return totals.busy_seconds + (totals.outstanding > 0 ? now_seconds() - totals.busy_since : 0);
}

double Recorder::stall_seconds(StallCause cause) const {
  const std::scoped_lock lock(mutex_);
  return stalls_[static_cast<std::size_t>(cause)];
}

void Recorder::start_timeline() {
  const std::scoped_lock lock(mutex_);
  recording_ = true;
}

bool Recorder::recording() const {
  const std::scoped_lock lock(mutex_);
  return recording_;
}

std::vector<Span> Recorder::stop_timeline() {
  const std::scoped_lock lock(mutex_);
  recording_ = false;
  return std::exchange(spans_, {});
}

}  // namespace overspill
