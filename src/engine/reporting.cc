// The report and the timeline.

#include <algorithm>
#include <numeric>

#include "engine/engine_impl.h"
#include "memory/footprint.h"
#include "trace/timeline.h"

namespace overspill {
namespace {

// Calls `visit(role, extent, may_live_on_gpu)` for everything that has a home.
template <typename Visit>
void for_each_role(const std::vector<Parameter>& parameters, Tiers& tiers, const Visit& visit) {
  for (const Parameter& parameter : parameters) {
    if (!parameter.external) visit("weights", parameter.weight, true);
    if (!parameter.external && parameter.trainable) visit("gradients", parameter.gradient, true);
    for (const ExtentId id : parameter.state) visit("optimizer", id, !parameter.external);
  }
  for (const ExtentId id : tiers.activations().pieces()) visit("activations", id, false);
}

// What the block that the median streamed byte belongs to needs of the window.
std::size_t typical_block_bytes(const std::vector<Parameter>& parameters, Tiers& tiers) {
  const Workload workload = tiers.workload_of(parameters, tiers.decodes());
  std::vector<std::size_t> blocks;
  for (const auto& block : tiers.blocks()) {
    std::size_t& bytes = blocks.emplace_back(0);
    for (const ParameterId id : block) {
      if (workload.parameters[id].use != Use::kEveryToken) continue;
      if (!tiers.store().streamed(parameters[id].weight)) continue;
      const std::size_t own = padded(parameters[id].bytes());
      bytes = workload.parameters[id].is_fetched_alone ? std::max(bytes, own) : bytes + own;
    }
  }
  std::ranges::sort(blocks);
  const std::size_t all = std::accumulate(blocks.begin(), blocks.end(), std::size_t{0});
  std::size_t typical = 0;
  for (std::size_t i = 0, below = 0; 2 * below < all; below += blocks[i++]) typical = blocks[i];
  return typical;
}

Report::Rates achieved_rates(const Counters& counters) {
  Report::Rates rates;
  const auto add = [&](const char* name, Lane lane, std::uint64_t amount) {
    const double seconds = counters[lane].busy_seconds;
    if (amount > 0 && seconds > 0) rates[name] = static_cast<double>(amount) / seconds;
  };
  add("disk_read", Lane::kDiskRead, counters[Lane::kDiskRead].bytes);
  add("disk_write", Lane::kDiskWrite, counters[Lane::kDiskWrite].bytes);
  add("to_device", Lane::kToDevice, counters[Lane::kToDevice].bytes);
  add("from_device", Lane::kFromDevice, counters[Lane::kFromDevice].bytes);
  add("host_update", Lane::kUpdate, counters.updated_on_host);
  return rates;
}

}  // namespace

void Engine::Impl::note_activity() {
  if (!at_first_activity) at_first_activity = tiers.processors().recorder().counters();
  last_activity = now_seconds();
  has_seen_backward |= backward_has_run;
}

Run Engine::Impl::run_with(const Counters& counters, const Report::Rates& ceilings) {
  Run run{.counters = counters,
          .ceilings = ceilings,
          .has_gpu = tiers.processors().gpu() != nullptr,
          .trains = has_seen_backward || counters.steps > 0,
          .pinning_refused = tiers.allocator().pinning_refused()};
  const Store& store = tiers.store();
  for_each_role(parameters, tiers, [&](const char*, ExtentId id, bool may_live_on_gpu) {
    const Tier home = store.home(id);
    const auto count = [&](Run::Memory& memory, Tier tier) {
      memory.whole_bytes += footprint(tier, store.bytes(id));
      if (home != tier) memory.spilled_bytes += store.bytes(id);
    };
    if (run.has_gpu && may_live_on_gpu) count(run.gpu, Tier::kGpu);
    if (home != Tier::kGpu) count(run.ram, Tier::kRam);
  });
  run.ram.whole_bytes = Staging::budget_leaving(run.ram.whole_bytes);
  run.gpu.budget_bytes = tiers.allocator().usage(Tier::kGpu).limit_bytes;
  run.ram.budget_bytes = tiers.allocator().usage(Tier::kRam).limit_bytes;
  // A card that has failed cannot say what it has free, and then nothing is.
  capture_error([&] {
    const Supply host = tiers.budgeter().share_of_ram({});
    run.ram.total_bytes = host.total_bytes;
    run.ram.available_bytes = host.available_bytes;
    if (!run.has_gpu) return;
    const Supply card = tiers.budgeter().supply(Tier::kGpu, {});
    run.gpu.available_bytes = tiers.budgeter().gpu_room();
    run.gpu.total_bytes =
        card.total_bytes - saturating_sub(card.available_bytes, run.gpu.available_bytes);
  });
  run.window_bytes = tiers.window_bytes();
  run.block_bytes = typical_block_bytes(parameters, tiers);
  // Decoding plans at least half a block on its way, and gives the window what it needs. Other
  // passes want a whole block, and give it no more than half of the room.
  run.ample_window_bytes = tiers.decodes() ? run.block_bytes * 3 / 2 : run.block_bytes * 2;
  const std::size_t room = (tiers.decodes() ? 2 : 4) * run.block_bytes;
  run.prefetching_bytes = run.has_gpu ? footprint(Tier::kGpu, room) : Staging::budget_leaving(room);
  // Advice is in terms of the user's budget, which includes what is reserved.
  const std::size_t reserved = tiers.budgeter().reserved_bytes(tiers.processors().compute_tier());
  Run::Memory& compute = run.has_gpu ? run.gpu : run.ram;
  compute.budget_bytes += reserved;
  compute.whole_bytes += reserved;
  run.prefetching_bytes += reserved;
  return run;
}

void Engine::Impl::mark_compute(Stream stream, const std::string& name) {
  Recorder& recorder = tiers.processors().recorder();
  if (!recorder.recording()) return;
  // Fences call back one at a time, so the span needs no lock.
  tiers.processors().fence(stream,
                           [&recorder, span = compute_span_, name](const std::exception_ptr&) {
                             const double now = now_seconds();
                             if (!span->name.empty())
                               recorder.add_compute(span->name, span->start, now);
                             span->name = name;
                             span->start = now;
                           });
}

Report Engine::report(const Report::Rates& ceilings) const {
  const auto turn = impl_->take_turn();
  Tiers& tiers = impl_->tiers;
  const Counters all = tiers.processors().recorder().counters();
  // Loading the model is no part of the run.
  const Counters first = impl_->at_first_activity.value_or(all);
  Counters in_use = all.since(first);
  in_use.seconds = std::max(0.0, impl_->last_activity - first.seconds);

  Report report;
  report.wall_seconds = in_use.seconds;
  report.compute_seconds = std::max(0.0, in_use.seconds - in_use.stall_seconds());
  for (std::size_t i = 0; i < kStallNames.size(); ++i) {
    report.stall_seconds[kStallNames[i]] = in_use.stalls[i];
  }
  report.rates = achieved_rates(in_use);
  report.ceilings = ceilings;
  for (const Tier tier : {Tier::kGpu, Tier::kRam}) {
    const std::size_t reserved = tiers.budgeter().reserved_bytes(tier);
    report.budget_bytes[tier_name(tier)] = tiers.allocator().usage(tier).limit_bytes + reserved;
    report.peak_bytes[tier_name(tier)] = tiers.allocator().usage(tier).peak_bytes + reserved;
  }
  report.peak_bytes["disk"] = tiers.scratch().peak_bytes();
  for (const char* role : {"weights", "gradients", "optimizer", "activations"}) {
    report.placement_bytes[role] = {{"gpu", 0}, {"ram", 0}, {"disk", 0}};
  }
  for_each_role(impl_->parameters, tiers, [&](const char* role, ExtentId id, bool) {
    report.placement_bytes[role][tier_name(tiers.store().home(id))] += tiers.store().bytes(id);
  });
  report.moved_bytes = {{"disk_read", all[Lane::kDiskRead].bytes},
                        {"disk_written", all[Lane::kDiskWrite].bytes},
                        {"to_device", all[Lane::kToDevice].bytes},
                        {"from_device", all[Lane::kFromDevice].bytes}};

  const Gpu* gpu = tiers.processors().gpu();
  const char* pinning = tiers.allocator().pinning_refused() ? "refused" : "yes";
  report.features = {
      {"device", gpu != nullptr ? gpu->name() : "cpu"},
      {"simd", tiers.processors().kernels().name},
      {"io", tiers.disk().backend_name()},
      {"direct_io", impl_->any_source_buffered || tiers.scratch().any_buffered() ? "no" : "yes"},
      {"scratch", tiers.scratch().any_in_memory() ? "in RAM" : "on disk"},
      {"sparse", tiers.records().sparse_mode()},
      {"pinned_memory", gpu != nullptr ? pinning : "not needed"}};
  diagnose(impl_->run_with(in_use, ceilings), report);
  return report;
}

bool Engine::is_losing_time() {
  const auto turn = impl_->take_turn();
  return impl_->watch.observe(impl_->tiers.processors().recorder().counters());
}

std::string Engine::warning(const Report::Rates& ceilings) {
  const auto turn = impl_->take_turn();
  return impl_->watch.warning(impl_->run_with(impl_->watch.settled(), ceilings));
}

void Engine::start_trace() {
  const auto turn = impl_->take_turn();
  impl_->tiers.processors().recorder().start_timeline();
}

std::string Engine::stop_trace(Stream stream) {
  const auto turn = impl_->take_turn();
  impl_->mark_compute(stream, "");
  // The timeline of a failed run is still wanted; the next call that needs data gets the error.
  capture_error([&] {
    impl_->tiers.processors().synchronize(stream);
    impl_->tiers.store().drain();
  });
  return timeline_json(impl_->tiers.processors().recorder().stop_timeline());
}

}  // namespace overspill
