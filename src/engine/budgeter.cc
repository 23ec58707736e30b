#include "engine/budgeter.h"

#include <algorithm>

#include "base/system.h"

namespace overspill {

Budgeter::Budgeter(const Processors& processors, const Allocator& allocator,
                   const EngineOptions& options)
    : processors_(processors), allocator_(allocator), options_(options) {
  if (processors.gpu() == nullptr) return;
  gpu_off_limits_bytes_ =
      saturating_sub(processors.gpu()->memory().free_bytes, options.gpu_allowance_bytes);
}

std::size_t Budgeter::held_bytes(Tier tier, const std::vector<Parameter>& parameters) const {
  std::size_t ours = allocator_.usage(tier).used_bytes;
  for (const Parameter& parameter : parameters) {
    if (parameter.awaits_weight && options_.handed_over_from == tier) ours += parameter.bytes();
  }
  return ours;
}

std::size_t Budgeter::reserved_bytes(Tier tier) const {
  return tier == processors_.compute_tier() ? options_.reserved_bytes : 0;
}

Supply Budgeter::supply(Tier tier, const std::vector<Parameter>& parameters) const {
  const std::size_t ours = held_bytes(tier, parameters);
  if (tier == Tier::kRam) {
    const HostMemory memory = host_memory();
    return {memory.total_bytes, memory.available_bytes + ours};
  }
  const GpuMemory memory = processors_.gpu()->memory();
  return {memory.total_bytes, memory.free_bytes + ours};
}

Supply Budgeter::share_of_ram(const std::vector<Parameter>& parameters) const {
  Supply found = supply(Tier::kRam, parameters);
  const std::size_t ours = held_bytes(Tier::kRam, parameters);
  found.available_bytes = ours + saturating_sub(found.available_bytes, ours) / ranks_on_machine();
  return found;
}

std::size_t Budgeter::budget(Tier tier, const std::vector<Parameter>& parameters,
                             const Workload& workload) const {
  if (tier == Tier::kRam) {
    return settle_budget(tier, options_.budgets.ram_bytes, share_of_ram(parameters), workload,
                         reserved_bytes(tier));
  }
  if (processors_.gpu() == nullptr) return 0;
  if (const auto learned = gpu_share_.budget()) {
    return std::max(*learned, least_compute_bytes(workload));
  }
  Supply found = supply(tier, parameters);
  found.available_bytes = saturating_sub(found.available_bytes, gpu_off_limits_bytes_);
  return settle_budget(tier, options_.budgets.gpu_bytes, found, workload, reserved_bytes(tier));
}

void Budgeter::note_arrangement(const Workload& workload, bool spills_from_gpu) {
  refused_gpu_bytes_.reset();
  least_gpu_bytes_ = least_compute_bytes(workload);
  spills_from_gpu_ = spills_from_gpu;
}

bool Budgeter::gpu_is_automatic() const {
  return processors_.gpu() != nullptr && !options_.budgets.gpu_bytes;
}

std::size_t Budgeter::gpu_room() const {
  return saturating_sub(supply(Tier::kGpu, {}).available_bytes, gpu_off_limits_bytes_);
}

void Budgeter::measure_gpu() {
  if (gpu_is_automatic()) gpu_share_.observe(gpu_room(), allocator_.usage(Tier::kGpu).used_bytes);
}

bool Budgeter::gpu_budget_is_outdated(bool may_grow) const {
  const auto learned = gpu_share_.budget();
  if (!learned || learned == refused_gpu_bytes_) return false;
  const std::size_t wanted = std::max(*learned, least_gpu_bytes_);
  const Allocator::Usage usage = allocator_.usage(Tier::kGpu);
  if (wanted + gpu_share_.tolerance() < std::min(usage.used_bytes, usage.limit_bytes)) return true;
  return may_grow && spills_from_gpu_ && wanted > usage.limit_bytes + usage.limit_bytes / 16;
}

bool Budgeter::offloads_activations() {
  if (options_.activations != Offloading::kWhenShort) {
    return options_.activations == Offloading::kAlways;
  }
  if (processors_.gpu() == nullptr) {
    const HostMemory memory = host_memory();
    return memory.available_bytes < memory.total_bytes / 10;
  }
  // It stays on, because the caller's cache hides how much memory later passes leave free.
  if (!offloads_activations_) {
    const std::size_t ours = allocator_.usage(Tier::kGpu).used_bytes;
    const std::size_t total = processors_.gpu()->memory().total_bytes - gpu_off_limits_bytes_;
    offloads_activations_ = (gpu_is_automatic() && spills_from_gpu_) ||
                            saturating_sub(gpu_room(), ours) < saturating_sub(total, ours) / 2;
  }
  return offloads_activations_;
}

}  // namespace overspill
