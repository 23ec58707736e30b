#include "engine/tiers.h"

#include <algorithm>
#include <utility>

#include "memory/footprint.h"

namespace overspill {

Tiers::Tiers(Hardware hardware, PoolOptions options)
    : options_(std::move(options)),
      caching_(hardware.caching),
      processors_(std::move(hardware.gpu), *hardware.kernels, hardware.threads,
                  std::move(hardware.measure_ram)),
      allocator_(processors_),
      budgeter_(processors_, allocator_, options_),
      scratch_(options_.budgets.disk_folders, caching_),
      disk_(std::move(hardware.io)),
      transfer_buffers_(allocator_, 0, Staging::kTransferBuffers),
      mover_(processors_, disk_, scratch_, transfer_buffers_),
      store_(processors_, allocator_, scratch_, mover_),
      activations_(store_),
      records_(processors_, allocator_, mover_, store_),
      kv_(processors_.compute_tier(), processors_.gpu() != nullptr ? !options_.budgets.gpu_bytes
                                                                   : !options_.budgets.ram_bytes) {
  blueprint_.staging.unit_bytes = 0;  // The first model decides what is of use.
  blueprint_.gpu_bytes = processors_.gpu() != nullptr ? options_.budgets.gpu_bytes.value_or(0) : 0;
  blueprint_.ram_bytes = options_.budgets.ram_bytes.value_or(0);
}

void Tiers::arrange(Permit& permit, const Members& members, Blueprint blueprint) {
  permit.exclude_others();
  // Extents have come and gone since the earlier blueprint was made, so its homes are looked up.
  blueprint_.homes = blueprint.homes;
  for (auto& [id, home] : blueprint_.homes) home = store_.home(id);
  const Tier tier = processors_.compute_tier();
  const std::size_t peak_before = peak_bytes(tier);
  const bool can_go_back = !std::exchange(in_disarray_, true);
  try {
    permit.wait([&] { carry_out(blueprint); });
  } catch (...) {
    if (!can_go_back) throw;
    permit.wait([&] { carry_out(blueprint_); });
    in_disarray_ = false;
    throw;
  }
  in_disarray_ = false;
  if (blueprint.workload.reserved_bytes != blueprint_.workload.reserved_bytes) {
    earlier_peaks_[index_of(tier)] = peak_before;
    allocator_.forget_peak(tier);
  }
  blueprint_ = std::move(blueprint);
  tell(members);
  budgeter_.note_arrangement(blueprint_.workload, blueprint_.spills_from_gpu);
}

void Tiers::carry_out(const Blueprint& blueprint) {
  const Workload& workload = blueprint.workload;
  const Placement& placement = blueprint.placement;
  records_.drop_cache();
  window_is_due_ = true;
  allocator_.set_limit(Tier::kGpu, blueprint.gpu_bytes);
  allocator_.set_limit(Tier::kRam, blueprint.ram_bytes);
  if (updater_ && updater_->relays()) {
    store_.prefetch({});
    store_.drain();
    updater_->relay_through(nullptr);
  }
  kv_.impose(blueprint.kv);
  store_.vacate(blueprint.homes);
  if (!blueprint.optimizes ||
      (updater_ && updater_->buffer_bytes() < blueprint.staging.update_buffer_bytes())) {
    updater_.reset();
  }
  transfer_buffers_.grow(blueprint.staging.transfer_buffer_bytes());
  if (blueprint.optimizes && !updater_) {
    updater_ = std::make_unique<Updater>(
        processors_, store_, mover_,
        std::make_unique<StagingBuffers>(allocator_, blueprint.staging.update_buffer_bytes(),
                                         Staging::kUpdateBuffers));
  }
  store_.skew_slots_from(skews_slots(workload, placement) ? kLeastSkewedBytes : SIZE_MAX);
  open_window(placement.window_bytes);
  store_.occupy(blueprint.homes);
  mover_.forget_reads();
  if (placement.relay_buffer_bytes > 0) open_relay(placement.relay_buffer_bytes);
  records_.make_cache(placement, blueprint.table_sizes, workload.record_bytes);
}

// Extents that are leased may have kept the room. The host then makes those updates too.
void Tiers::open_relay(std::size_t buffer_bytes) {
  const Allocator::Usage usage = allocator_.usage(Tier::kGpu);
  if (usage.used_bytes + footprint(Tier::kGpu, Placement::kRelayBuffers * buffer_bytes) >
      usage.limit_bytes)
    return;
  updater_->relay_through(std::make_unique<StagingBuffers>(allocator_, buffer_bytes,
                                                           Placement::kRelayBuffers, Tier::kGpu));
}

void Tiers::tell(const Members& members) const {
  std::size_t index = 0;
  std::size_t tables = 0;
  for (Member* member : members) {
    member->decodes = member->wants_to_decode();
    member->first_table = tables;
    tables += member->decodes ? member->tables().size() : 0;
    const bool state_waits = state_can_wait(*member);
    for (Parameter& parameter : member->parameters) {
      const auto& needs = blueprint_.workload.parameters[index];
      const auto& homes = blueprint_.placement.parameters[index++];
      const bool streams = homes.weight != processors_.compute_tier();
      const bool in_parts = streams && needs.use >= Use::kLookedUp;
      parameter.arranged = {homes.weight, in_parts,
                            in_parts || (streams && needs.is_fetched_alone)};
      if (state_waits) parameter.arranged.awaited_homes = homes.state;
    }
    const auto& decoding = member->options.decoding;
    if (!decoding || !decoding->can_split || processors_.gpu() == nullptr) continue;
    for (const ParameterId id : decoding->multiplied) {
      Parameter::Arranged& arranged = member->parameters.at(id).arranged;
      arranged.is_split = arranged.weight_home == Tier::kRam && !arranged.is_read_in_parts;
    }
  }
}

SplitServer* Tiers::split_server(Permit& permit) {
  if (!std::exchange(has_tried_to_split_, true)) {
    capture_error([&] {
      split_server_ = permit.wait([this] { return std::make_unique<SplitServer>(processors_); });
    });
  }
  return split_server_.get();
}

std::size_t Tiers::peak_bytes(Tier tier) const {
  return std::max(earlier_peaks_[index_of(tier)],
                  allocator_.usage(tier).peak_bytes + blueprint_.workload.reserved_on(tier));
}

void Tiers::note_kv_peak() {
  const Tier tier = processors_.compute_tier();
  const std::size_t bytes = allocator_.usage(tier).used_bytes + kv_.charged_bytes(tier) +
                            blueprint_.workload.reserved_bytes;
  earlier_peaks_[index_of(tier)] = std::max(earlier_peaks_[index_of(tier)], bytes);
}

void Tiers::occupy(Permit& permit, const Store::Homes& homes) {
  permit.exclude_others();
  permit.wait([&] { store_.occupy(homes); });
}

void Tiers::remove(Permit& permit, const Member& member, std::span<const ExtentId> extents) {
  records_.await_transfers(permit, member);
  permit.wait([&] { store_.remove(extents); });
}

void Tiers::release_window(Permit& permit) {
  permit.exclude_others();
  window_is_due_ = true;
  permit.wait([this] { store_.vacate({}); });
}

void Tiers::restore_window(Permit& permit) {
  if (!window_is_due_ || store_.window_in_use()) return;
  permit.exclude_others();
  permit.wait([this] { open_window(blueprint_.placement.window_bytes); });
}

void Tiers::open_window(std::size_t bytes) {
  store_.prefetch({});
  store_.drain();
  window_is_due_ = !store_.resize_window(bytes);
}

}  // namespace overspill
