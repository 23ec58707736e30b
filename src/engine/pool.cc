#include "engine/pool.h"

#include <algorithm>
#include <utility>

#include "engine/pool_core.h"
#include "trace/timeline.h"

namespace overspill {

Pool::Pool(const PoolOptions& options) : Pool(options, Hardware::detect(options.gpu)) {}

// A forked child has none of the threads that destruction would wait for.
Pool::Pool(const PoolOptions& options, Hardware hardware)
    : core_(new PoolCore(std::move(hardware), options), [](PoolCore* core) {
        if (!core->turns().in_forked_child()) delete core;
      }) {}

void Pool::synchronize() {
  Turn turn(core_->turns());
  Store& store = core_->store();
  if (!store.is_updating()) return turn.wait([&] { store.drain(); });
  StallMeter meter(core_->processors(), 0);
  turn.wait([&] { store.drain(); });
  meter.charge(StallMeter::Reason::kUpdate, "the last step");
  for (Member* member : core_->members()) {
    if (member->state_is_in_use) core_->reporter().note_activity(*member);
  }
}

void Pool::trim() {
  Turn turn(core_->turns());
  core_->tiers().release_window(turn);
}

void Pool::note_out_of_memory() {
  const Turn turn(core_->turns());
  core_->tiers().budgeter().gpu_share().note_out_of_memory();
}

std::size_t Pool::gpu_floor() const {
  const Turn turn(core_->turns());
  return core_->tiers().budgeter().gpu_floor();
}

void Pool::expect_in_ram(std::size_t bytes) {
  Turn turn(core_->turns());
  core_->tiers().budgeter().expect_in_ram(bytes);
  core_->adapt(turn, false);
}

bool Pool::is_all_resident() const {
  const Turn turn(core_->turns(), Turn::kGlance);
  return std::ranges::all_of(core_->members(), [this](const Member* member) {
    return std::ranges::none_of(member->parameters, [this](const Parameter& each) {
      return each.has_weight() && core_->store().streamed(each.weight);
    });
  });
}

bool Pool::is_unusable() const {
  return core_->turns().in_forked_child() || core_->store().has_failed();
}

Report Pool::report(const Report::Rates& ceilings) const {
  const Turn turn(core_->turns(), Turn::kGlance);
  return core_->reporter().report(ceilings);
}

bool Pool::is_losing_time() {
  const Turn turn(core_->turns());
  return core_->reporter().is_losing_time();
}

std::string Pool::warning(const Report::Rates& ceilings) {
  const Turn turn(core_->turns());
  return core_->reporter().warning(ceilings);
}

void Pool::start_trace() {
  const Turn turn(core_->turns());
  core_->processors().recorder().start_timeline();
}

std::string Pool::stop_trace(Stream stream) {
  Turn turn(core_->turns());
  core_->reporter().mark_compute(stream, "");
  // The timeline of a failed run is still wanted; the next call that needs data gets the error.
  capture_error([&] {
    turn.wait([&] {
      core_->processors().synchronize(stream);
      core_->store().drain();
    });
  });
  return timeline_json(core_->processors().recorder().stop_timeline());
}

}  // namespace overspill
