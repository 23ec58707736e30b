#include "engine/tiers.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/system.h"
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
      gpu_off_limits_bytes_(
          machine_.gpu() == nullptr
              ? 0
              : saturating_sub(machine_.gpu()->memory().free_bytes, options_.gpu_allowance_bytes)),
      allocator_(machine_),
      scratch_(options_.budgets.disk_folders, caching_),
      disk_(std::move(hardware.io)),
      staging_(settle_staging(parameters)),
      transfer_buffers_(allocator_, staging_.transfer_buffer_bytes(), Staging::kTransferBuffers),
      mover_(machine_, disk_, scratch_, transfer_buffers_),
      store_(machine_, allocator_, scratch_, mover_),
      activations_(store_, staging_.activation_piece_bytes()) {}

Staging Tiers::settle_staging(const std::vector<Parameter>& parameters) {
  const Workload workload = workload_of(parameters);
  for (const Tier tier : {Tier::kGpu, Tier::kRam}) {
    allocator_.set_limit(tier, budget(tier, parameters, workload));
  }
  std::size_t largest = 0;
  for (const Parameter& parameter : parameters) largest = std::max(largest, parameter.elements);
  return Staging::within(allocator_.usage(Tier::kRam).limit_bytes, largest);
}

Workload Tiers::workload_of(const std::vector<Parameter>& parameters) const {
  Workload workload{{}, options_.blocks, machine_.compute_tier()};
  for (const Parameter& parameter : parameters) {
    auto& needs = workload.parameters.emplace_back();
    needs.weight_bytes = parameter.external ? 0 : parameter.bytes();
    needs.gradient_bytes = parameter.trainable ? needs.weight_bytes : 0;
    for (const ExtentId id : parameter.state) needs.state_bytes.push_back(store_.bytes(id));
  }
  return workload;
}

Supply Tiers::supply(Tier tier, const std::vector<Parameter>& parameters) const {
  std::size_t ours = allocator_.usage(tier).used_bytes;
  for (const Parameter& parameter : parameters) {
    if (parameter.awaits_weight && options_.handed_over_from == tier) ours += parameter.bytes();
  }
  if (tier == Tier::kRam) {
    const HostMemory memory = host_memory();
    return {memory.total_bytes, memory.available_bytes + ours};
  }
  const GpuMemory memory = machine_.gpu()->memory();
  return {memory.total_bytes, memory.free_bytes + ours};
}

std::size_t Tiers::budget(Tier tier, const std::vector<Parameter>& parameters,
                          const Workload& workload) const {
  if (tier == Tier::kRam) {
    return settle_budget(tier, options_.budgets.ram_bytes, supply(tier, parameters), workload);
  }
  if (machine_.gpu() == nullptr) return 0;
  if (const auto learned = gpu_share_.budget()) {
    return std::max(*learned, least_compute_bytes(workload));
  }
  Supply found = supply(tier, parameters);
  found.available_bytes = saturating_sub(found.available_bytes, gpu_off_limits_bytes_);
  return settle_budget(tier, options_.budgets.gpu_bytes, found, workload);
}

bool Tiers::gpu_is_automatic() const {
  return machine_.gpu() != nullptr && !options_.budgets.gpu_bytes;
}

std::size_t Tiers::gpu_room() const {
  return saturating_sub(supply(Tier::kGpu, {}).available_bytes, gpu_off_limits_bytes_);
}

void Tiers::measure_gpu() {
  if (gpu_is_automatic()) gpu_share_.observe(gpu_room(), allocator_.usage(Tier::kGpu).used_bytes);
}

bool Tiers::gpu_budget_is_outdated(bool may_grow) const {
  const auto learned = gpu_share_.budget();
  if (!learned) return false;
  const std::size_t wanted = std::max(*learned, least_gpu_bytes_);
  const Allocator::Usage usage = allocator_.usage(Tier::kGpu);
  if (wanted == refused_gpu_bytes_) return false;
  if (wanted + gpu_share_.tolerance() < std::min(usage.used_bytes, usage.limit_bytes)) return true;
  return may_grow && spills_from_gpu_ && wanted > usage.limit_bytes + usage.limit_bytes / 16;
}

bool Tiers::offloads_activations() {
  if (options_.activations != Offloading::kWhenShort) {
    return options_.activations == Offloading::kAlways;
  }
  if (machine_.gpu() == nullptr) {
    const HostMemory memory = host_memory();
    return memory.available_bytes < memory.total_bytes / 10;
  }
  // It stays on, because the caller's cache hides how much memory later passes leave free.
  if (!offloads_activations_) {
    const std::size_t ours = allocator_.usage(Tier::kGpu).used_bytes;
    const std::size_t total = machine_.gpu()->memory().total_bytes - gpu_off_limits_bytes_;
    offloads_activations_ = (gpu_is_automatic() && spills_from_gpu_) ||
                            saturating_sub(gpu_room(), ours) < saturating_sub(total, ours) / 2;
  }
  return offloads_activations_;
}

void Tiers::arrange(const std::vector<Parameter>& parameters) {
  Workload workload = workload_of(parameters);
  const std::vector<ExtentId> pieces = activations_.pieces();
  workload.activation_pieces = pieces.size();
  workload.piece_bytes = activations_.piece_bytes();
  workload.largest_activation_bytes = activations_.largest_bytes();
  const bool optimizes = std::ranges::any_of(
      parameters, [](const Parameter& parameter) { return !parameter.state.empty(); });
  const std::size_t staging_bytes = staging_.bytes(optimizes);
  const std::size_t gpu_bytes = budget(Tier::kGpu, parameters, workload);
  // Staging keeps its first size, even if an automatic budget has shrunk since.
  const std::size_t ram_bytes =
      std::max(budget(Tier::kRam, parameters, workload),
               staging_bytes + (machine_.gpu() != nullptr ? 0 : least_compute_bytes(workload)));
  Placement placement = place(workload, gpu_bytes, ram_bytes - staging_bytes);
  refused_gpu_bytes_ = gpu_bytes;
  check_room(parameters, placement, staging_bytes);
  refused_gpu_bytes_.reset();

  Store::Homes homes;
  spills_from_gpu_ = false;
  for_each_home(parameters, placement, [&](const Parameter& parameter, ExtentId id, Tier tier) {
    if (id != parameter.weight || !parameter.awaits_weight) homes.emplace_back(id, tier);
    spills_from_gpu_ |= tier != Tier::kGpu && !parameter.external;
  });
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    homes.emplace_back(pieces[i], placement.activation_pieces[i]);
  }
  state_bytes_ = 0;
  for (const auto& needs : workload.parameters) {
    state_bytes_ =
        std::accumulate(needs.state_bytes.begin(), needs.state_bytes.end(), state_bytes_);
  }
  least_gpu_bytes_ = least_compute_bytes(workload);
  placement_ = std::move(placement);
  window_released_ = true;
  allocator_.set_limit(Tier::kGpu, gpu_bytes);
  allocator_.set_limit(Tier::kRam, ram_bytes);
  store_.vacate(homes);
  if (optimizes && !updater_) {
    updater_ = std::make_unique<Updater>(
        machine_, store_, mover_,
        std::make_unique<BufferPool>(allocator_, staging_.update_buffer_bytes(),
                                     Staging::kUpdateBuffers));
  }
  restore_window();
  store_.occupy(homes);
}

void Tiers::check_room(const std::vector<Parameter>& parameters, const Placement& placement,
                       std::size_t staging_bytes) {
  std::array<std::size_t, 3> needed{0, staging_bytes, 0};  // By Tier.
  needed[static_cast<std::size_t>(machine_.compute_tier())] += placement.window_bytes;
  for_each_home(parameters, placement, [&](const Parameter& parameter, ExtentId id, Tier tier) {
    const bool stays_in_source = !parameter.external && id == parameter.weight &&
                                 tier == Tier::kDisk && !parameter.awaits_weight &&
                                 parameter.state.empty();
    if (!stays_in_source) needed[static_cast<std::size_t>(tier)] += padded(store_.bytes(id));
  });
  for (const Tier tier : placement.activation_pieces) {
    needed[static_cast<std::size_t>(tier)] += activations_.piece_bytes();
  }

  for (const Tier tier : {Tier::kGpu, Tier::kRam}) {
    const std::size_t bytes = needed[static_cast<std::size_t>(tier)];
    const std::size_t available = bytes > 0 ? supply(tier, parameters).available_bytes : 0;
    if (bytes <= available) continue;
    throw BudgetError("this job would fill " + format_bytes(bytes) + " of its " + tier_name(tier) +
                      " budget, but only " + format_bytes(available) + " is free. Lower " +
                      tier_name(tier) + ", or leave it as \"auto\".");
  }
  const std::size_t spilled = needed[static_cast<std::size_t>(Tier::kDisk)];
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
