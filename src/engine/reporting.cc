// The report and the timeline.

#include "engine/engine_impl.h"
#include "trace/diagnosis.h"
#include "trace/timeline.h"

namespace overspill {
namespace {

void add_placement(Report& report, const std::vector<Parameter>& parameters,
                   const std::vector<ExtentId>& activations, const Store& store) {
  for (const char* role : {"weights", "gradients", "optimizer", "activations"}) {
    report.placement_bytes[role] = {{"gpu", 0}, {"ram", 0}, {"disk", 0}};
  }
  const auto count = [&](const char* role, ExtentId id) {
    report.placement_bytes[role][tier_name(store.home(id))] += store.bytes(id);
  };
  for (const Parameter& parameter : parameters) {
    if (!parameter.external) count("weights", parameter.weight);
    if (!parameter.external && parameter.trainable) count("gradients", parameter.gradient);
    for (const ExtentId id : parameter.state) count("optimizer", id);
  }
  for (const ExtentId id : activations) count("activations", id);
}

}  // namespace

void Engine::Impl::note_activity() {
  last_activity = now_seconds();
  if (first_activity == 0) first_activity = last_activity;
}

void Engine::Impl::mark_compute(Stream stream, const std::string& name) {
  Recorder& recorder = tiers.machine().recorder();
  if (!recorder.recording()) return;
  // Fences call back one at a time, so the span needs no lock.
  tiers.machine().fence(stream, [&recorder, span = compute_span_, name](const std::exception_ptr&) {
    const double now = now_seconds();
    if (!span->name.empty()) recorder.add_compute(span->name, span->start, now);
    span->name = name;
    span->start = now;
  });
}

Report Engine::report() const {
  const auto turn = impl_->take_turn();
  Tiers& tiers = impl_->tiers;
  const Recorder& recorder = tiers.machine().recorder();
  Report report;
  report.wall_seconds = impl_->last_activity - impl_->first_activity;
  for (const Tier tier : {Tier::kGpu, Tier::kRam}) {
    report.budget_bytes[tier_name(tier)] = tiers.allocator().usage(tier).limit_bytes;
    report.peak_bytes[tier_name(tier)] = tiers.allocator().usage(tier).peak_bytes;
  }
  report.peak_bytes["disk"] = tiers.scratch().peak_bytes();
  add_placement(report, impl_->parameters, tiers.activations().pieces(), tiers.store());
  report.moved_bytes = {{"disk_read", recorder.moved_bytes(Lane::kDiskRead)},
                        {"disk_written", recorder.moved_bytes(Lane::kDiskWrite)},
                        {"to_device", recorder.moved_bytes(Lane::kToDevice)},
                        {"from_device", recorder.moved_bytes(Lane::kFromDevice)}};
  for (std::size_t i = 0; i < kStallNames.size(); ++i) {
    report.stall_seconds[kStallNames[i]] = recorder.stall_seconds(static_cast<StallCause>(i));
  }

  const Gpu* gpu = tiers.machine().gpu();
  const char* pinning = tiers.allocator().pinning_refused() ? "refused" : "yes";
  report.features = {
      {"device", gpu != nullptr ? gpu->name() : "cpu"},
      {"simd", tiers.machine().kernels().name},
      {"io", tiers.disk().backend_name()},
      {"direct_io", impl_->any_source_buffered || tiers.scratch().any_buffered() ? "no" : "yes"},
      {"scratch", tiers.scratch().any_in_memory() ? "in RAM" : "on disk"},
      {"sparse", tiers.records().sparse_mode()},
      {"pinned_memory", gpu != nullptr ? pinning : "not needed"}};
  diagnose(report);
  return report;
}

void Engine::start_trace() {
  const auto turn = impl_->take_turn();
  impl_->tiers.machine().recorder().start_timeline();
}

std::string Engine::stop_trace(Stream stream) {
  const auto turn = impl_->take_turn();
  impl_->mark_compute(stream, "");
  // The timeline of a failed run is still wanted; the next call that needs data gets the error.
  capture_error([&] {
    impl_->tiers.machine().synchronize(stream);
    impl_->tiers.store().drain();
  });
  return timeline_json(impl_->tiers.machine().recorder().stop_timeline());
}

}  // namespace overspill
