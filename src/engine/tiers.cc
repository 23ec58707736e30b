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
      processors_(std::move(hardware.gpu), *hardware.kernels, hardware.threads),
      allocator_(processors_),
      budgeter_(processors_, allocator_, options_),
      scratch_(options_.budgets.disk_folders, caching_),
      disk_(std::move(hardware.io)),
      staging_(settle_staging(parameters)),
      transfer_buffers_(allocator_, staging_.transfer_buffer_bytes(), Staging::kTransferBuffers),
      mover_(processors_, disk_, scratch_, transfer_buffers_),
      store_(processors_, allocator_, scratch_, mover_),
      activations_(store_, staging_.activation_piece_bytes()),
      records_(processors_, allocator_, disk_, transfer_buffers_, mover_, store_, caching_,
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
  Workload workload{{}, options_.blocks, processors_.compute_tier()};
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

Tiers::Plan Tiers::plan(const std::vector<Parameter>& parameters, bool for_decoding) {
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

  Plan plan{std::move(workload), std::move(placement), {}, gpu_bytes, ram_bytes};
  for_each_home(parameters, plan.placement,
                [&](const Parameter& parameter, ExtentId id, Tier tier) {
                  if (id != parameter.weight || !parameter.awaits_weight)
                    plan.homes.emplace_back(id, tier);
                  if (id != parameter.weight && id != parameter.gradient)
                    plan.state_bytes += store_.bytes(id);
                  plan.spills_from_gpu |= tier != Tier::kGpu && !parameter.external;
                });
  for (std::size_t i = 0; i < plan.workload.activation_pieces; ++i) {
    plan.homes.emplace_back(activations_.pieces()[i], plan.placement.activation_pieces[i]);
  }
  return plan;
}

void Tiers::arrange(Plan plan) {
  // Extents have come and gone since the earlier plan was made, so its homes are looked up.
  plan_.homes = plan.homes;
  for (auto& [id, tier] : plan_.homes) tier = store_.home(id);
  const bool can_go_back = !std::exchange(in_disarray_, true);
  try {
    carry_out(plan);
  } catch (...) {
    if (!can_go_back) throw;
    if (plan_.state_bytes == 0) updater_.reset();
    carry_out(plan_);
    in_disarray_ = false;
    throw;
  }
  in_disarray_ = false;
  plan_ = std::move(plan);
  budgeter_.note_arrangement(plan_.workload, plan_.spills_from_gpu);
}

void Tiers::carry_out(const Plan& plan) {
  const Workload& workload = plan.workload;
  const Placement& placement = plan.placement;
  read_in_parts_.assign(workload.parameters.size(), false);
  left_out_of_blocks_ = read_in_parts_;
  records_.drop_cache();
  window_released_ = true;
  allocator_.set_limit(Tier::kGpu, plan.gpu_bytes);
  allocator_.set_limit(Tier::kRam, plan.ram_bytes);
  store_.vacate(plan.homes);
  const std::size_t transit = largest_transit_bytes(workload, placement, Use::kPromptOnly);
  const bool skews = workload.decodes && processors_.gpu() == nullptr &&
                     placement.window_bytes >= transit + transit / (kLeastSkewedBytes / kPageBytes);
  store_.skew_slots_from(skews ? kLeastSkewedBytes : SIZE_MAX);
  if (plan.state_bytes > 0 && !updater_) {
    updater_ = std::make_unique<Updater>(
        processors_, store_, mover_,
        std::make_unique<StagingBuffers>(allocator_, staging_.update_buffer_bytes(),
                                         Staging::kUpdateBuffers));
  }
  open_window(placement.window_bytes);
  store_.occupy(plan.homes);
  records_.make_cache(placement, workload.record_bytes);
  for (ParameterId id = 0; id < workload.parameters.size(); ++id) {
    if (placement.parameters[id].weight == processors_.compute_tier()) continue;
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
  store_.occupy({{parameter.weight, plan_.placement.parameters[id].weight}});
}

SectionStream Tiers::section_stream(Stream stream) {
  processors_.synchronize(stream);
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
  if (window_released_) open_window(window_bytes());
}

void Tiers::open_window(std::size_t bytes) {
  store_.drain();
  store_.resize_window(bytes);
  window_released_ = false;
}

}  // namespace overspill
