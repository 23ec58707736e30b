#include "engine/tiers.h"

#include <algorithm>
#include <array>
#include <utility>

#include "overspill/error.h"

namespace overspill {
namespace {

// Calls `visit(parameter, extent, tier)` for each extent that is in use.
template <typename Visit>
void for_each_home(const std::vector<Parameter>& parameters, const Placement& placement,
                   const Visit& visit) {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    const auto& homes = placement.parameters[i];
    if (!parameter.external) visit(parameter, parameter.weight, homes.weight);
    if (!parameter.external && parameter.trainable) {
      visit(parameter, parameter.gradient, homes.gradient);
    }
    for (std::size_t chunk = 0; chunk < parameter.state.size(); ++chunk) {
      visit(parameter, parameter.state[chunk], homes.state[chunk]);
    }
  }
}

}  // namespace

Tiers::Tiers(Hardware hardware, EngineOptions options, const std::vector<Parameter>& parameters)
    : options_(std::move(options)),
      caching_(hardware.caching),
      machine_(std::move(hardware.gpu), *hardware.kernels, hardware.threads),
      allocator_(machine_),
      budgeter_(machine_, allocator_, options_),
      scratch_(options_.budgets.disk_folders, caching_),
      disk_(std::move(hardware.io)),
      staging_(settle_staging(parameters)),
      transfer_buffers_(allocator_, staging_.transfer_buffer_bytes(), Staging::kTransferBuffers),
      mover_(machine_, disk_, scratch_, transfer_buffers_),
      store_(machine_, allocator_, scratch_, mover_),
      activations_(store_, staging_.activation_piece_bytes()),
      records_(machine_, allocator_, disk_, transfer_buffers_, mover_, store_, caching_,
               options_.decoding ? options_.decoding->tables : std::span<const RecordTable>()) {}

Staging Tiers::settle_staging(const std::vector<Parameter>& parameters) {
  const Workload workload = workload_of(parameters, true);
  for (const Tier tier : {Tier::kGpu, Tier::kRam}) {
    allocator_.set_limit(tier, budgeter_.budget(tier, parameters, workload));
  }
  std::size_t largest = 0;
  for (const Parameter& parameter : parameters) largest = std::max(largest, parameter.elements);
  return Staging::within(allocator_.usage(Tier::kRam).limit_bytes, largest);
}

Workload Tiers::workload_of(const std::vector<Parameter>& parameters, bool for_decoding) const {
  Workload workload{{}, options_.blocks, machine_.compute_tier()};
  for (const Parameter& parameter : parameters) {
    auto& needs = workload.parameters.emplace_back();
    needs.weight_bytes = parameter.external ? 0 : parameter.bytes();
    needs.gradient_bytes = parameter.trainable ? needs.weight_bytes : 0;
    needs.can_stay_in_source = !parameter.awaits_weight && parameter.state.empty();
    for (const ExtentId id : parameter.state) needs.state_bytes.push_back(store_.bytes(id));
  }
  if (for_decoding && options_.decoding) describe_decoding(*options_.decoding, workload);
  return workload;
}

void Tiers::arrange(const std::vector<Parameter>& parameters, bool for_decoding) {
  Workload workload = workload_of(parameters, for_decoding);
  workload.activation_pieces = activations_.pieces().size();
  workload.piece_bytes = activations_.piece_bytes();
  workload.largest_activation_bytes = workload.decodes ? 0 : activations_.largest_bytes();
  const bool optimizes = std::ranges::any_of(
      parameters, [](const Parameter& parameter) { return !parameter.state.empty(); });
  const std::size_t gpu_bytes = budgeter_.budget(Tier::kGpu, parameters, workload);
  auto [placement, ram_bytes, needed] =
      arrange_within(workload, gpu_bytes, budgeter_.budget(Tier::kRam, parameters, workload),
                     staging_.bytes(optimizes));
  budgeter_.note_attempt();
  check_room(parameters, needed);

  Store::Homes homes;
  bool spills_from_gpu = false;
  state_bytes_ = 0;
  for_each_home(parameters, placement, [&](const Parameter& parameter, ExtentId id, Tier tier) {
    if (id != parameter.weight || !parameter.awaits_weight) homes.emplace_back(id, tier);
    if (id != parameter.weight && id != parameter.gradient) state_bytes_ += store_.bytes(id);
    spills_from_gpu |= tier != Tier::kGpu && !parameter.external;
  });
  for (std::size_t i = 0; i < workload.activation_pieces; ++i) {
    homes.emplace_back(activations_.pieces()[i], placement.activation_pieces[i]);
  }
  budgeter_.note_arrangement(workload, spills_from_gpu);
  placement_ = std::move(placement);
  decodes_ = workload.decodes;
  read_in_parts_.assign(parameters.size(), false);
  left_out_of_blocks_ = read_in_parts_;
  records_.drop_cache();
  window_released_ = true;
  allocator_.set_limit(Tier::kGpu, gpu_bytes);
  allocator_.set_limit(Tier::kRam, ram_bytes);
  store_.vacate(homes);
  const std::size_t transit = largest_transit_bytes(workload, placement_, Use::kPromptOnly);
  const bool skews =
      decodes_ && machine_.gpu() == nullptr &&
      placement_.window_bytes >= transit + transit / (kLeastSkewedBytes / kPageBytes);
  store_.skew_slots_from(skews ? kLeastSkewedBytes : SIZE_MAX);
  if (optimizes && !updater_) {
    updater_ = std::make_unique<Updater>(
        machine_, store_, mover_,
        std::make_unique<BufferPool>(allocator_, staging_.update_buffer_bytes(),
                                     Staging::kUpdateBuffers));
  }
  restore_window();
  store_.occupy(homes);
  records_.make_cache(placement_, workload.record_bytes);
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    if (placement_.parameters[id].weight == machine_.compute_tier()) continue;
    read_in_parts_[id] = workload.parameters[id].use >= Use::kLookedUp;
    left_out_of_blocks_[id] = read_in_parts_[id] || workload.parameters[id].is_fetched_alone;
  }
}

void Tiers::check_room(const std::vector<Parameter>& parameters, TierBytes needed) {
  for (const Tier tier : {Tier::kGpu, Tier::kRam}) {
    const std::size_t bytes = needed[index_of(tier)];
    const std::size_t available =
        bytes > 0 ? budgeter_.supply(tier, parameters).available_bytes : 0;
    if (bytes <= available) continue;
    throw BudgetError("this job would fill " + format_bytes(bytes) + " of its " + tier_name(tier) +
                      " budget, but only " + format_bytes(available) + " is free. Lower " +
                      tier_name(tier) + ", or leave it as \"auto\".");
  }
  const std::size_t spilled = needed[index_of(Tier::kDisk)];
  if (spilled > 0 && spilled > scratch_.capacity_bytes()) {
    throw BudgetError("this job needs " + format_bytes(spilled) + " of scratch space, but " +
                      scratch_.folders().front() + " has room for " +
                      format_bytes(scratch_.capacity_bytes()) +
                      ". Free some space, add a folder to disk, or raise ram by " +
                      format_bytes(saturating_sub(spilled, scratch_.capacity_bytes())) + ".");
  }
}

void Tiers::admit(ParameterId id, const Parameter& parameter) {
  store_.occupy({{parameter.weight, placement_.parameters[id].weight}});
}

SectionStream Tiers::section_stream(Stream stream) {
  machine_.synchronize(stream);
  records_.forget();
  store_.prefetch({});
  store_.drain();
  return {store_, mover_, disk_, transfer_buffers_};
}

void Tiers::release_window() {
  store_.vacate({});
  window_released_ = true;
}

void Tiers::restore_window() {
  if (!window_released_) return;
  store_.drain();
  store_.resize_window(placement_.window_bytes);
  window_released_ = false;
}

}  // namespace overspill
