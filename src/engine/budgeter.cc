#include "engine/budgeter.h"

#include <algorithm>
#include <tuple>

#include "base/system.h"

namespace overspill {

Budgeter::Budgeter(const Processors& processors, const Allocator& allocator,
                   const PoolOptions& options)
    : processors_(processors),
      allocator_(allocator),
      options_(options),
      ram_watch_([&processors] { return processors.measure_ram(); }) {
  if (processors.gpu() == nullptr) return;
  if (processors.gpu()->shares_ram()) {
    const auto [total_bytes, free_bytes] = processors.measure_ram();
    const Supplies divided = divide_shared_memory({total_bytes, free_bytes}, options.budgets);
    division_ = {divided.ram.available_bytes, free_bytes - divided.gpu.available_bytes};
  }
  gpu_off_limits_bytes_ =
      saturating_sub(supply(Tier::kGpu, {}).available_bytes, options.gpu_allowance_bytes);
}

std::size_t Budgeter::held_bytes(Tier tier, const Workload& workload) const {
  std::size_t ours = allocator_.usage(tier).used_bytes;
  for (const auto& needs : workload.parameters) {
    if (needs.handed_over_from == tier) ours += needs.weight_bytes;
  }
  return ours;
}

Supply Budgeter::supply(Tier tier, const Workload& workload) const {
  const std::size_t ours = held_bytes(tier, workload);
  if (tier == Tier::kGpu && !division_) {
    const GpuMemory memory = processors_.gpu()->memory();
    return {memory.total_bytes, memory.free_bytes + ours};
  }
  const auto [total_bytes, free_bytes] = processors_.measure_ram();
  if (!division_) return {total_bytes, free_bytes + ours};
  if (tier == Tier::kRam)
    return {total_bytes, std::min(free_bytes + ours, division_->for_ram_bytes)};
  const std::size_t both = free_bytes + ours + held_bytes(Tier::kRam, workload);
  return {total_bytes, saturating_sub(both, division_->kept_from_gpu_bytes)};
}

Supply Budgeter::ram_supply(const Workload& workload) const {
  Supply found = supply(Tier::kRam, workload);
  const std::size_t ours = held_bytes(Tier::kRam, workload);
  found.available_bytes = ours + saturating_sub(found.available_bytes, ours) / ranks_;
  return found;
}

std::size_t Budgeter::budget(Tier tier, const Workload& workload) const {
  if (tier == Tier::kRam) {
    const std::size_t settled =
        settle_budget(tier, options_.budgets.ram_bytes, ram_supply(workload), workload,
                      workload.reserved_on(tier));
    if (options_.budgets.ram_bytes) return settled;
    const std::size_t ceiling = saturating_sub(
        std::min(ram_claim_.ceiling(), options_.ram_allowance_bytes), workload.reserved_on(tier));
    return std::min(settled, std::max(ceiling, least_budget(tier, workload)));
  }
  if (processors_.gpu() == nullptr) return 0;
  if (const auto learned = gpu_claim_.budget()) {
    return std::max(*learned, least_compute_bytes(workload));
  }
  Supply found = supply(tier, workload);
  found.available_bytes = saturating_sub(found.available_bytes, gpu_off_limits_bytes_);
  return settle_budget(tier, options_.budgets.gpu_bytes, found, workload,
                       workload.reserved_on(tier));
}

void Budgeter::note_attempt() {
  refused_gpu_bytes_ = gpu_claim_.budget();
  ram_must_shrink_ = false;
}

void Budgeter::note_arrangement(const Workload& workload, bool spills_from_gpu) {
  ram_claim_.note_arrangement(allocator_.usage(Tier::kRam).limit_bytes,
                              ram_supply({}).available_bytes);
  least_ram_bytes_ = least_budget(Tier::kRam, workload);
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

std::size_t Budgeter::gpu_floor() const {
  if (!gpu_is_automatic()) return 0;
  return std::min(allocator_.usage(Tier::kGpu).used_bytes,
                  std::max(least_gpu_bytes_, gpu_claim_.least_ceiling()));
}

void Budgeter::expect_in_ram(std::size_t callers_bytes) {
  ram_watch_.trim();
  ram_claim_.expect(callers_bytes, ram_supply({}).available_bytes);
  ram_must_shrink_ = holds_too_much_ram();
}

bool Budgeter::holds_too_much_ram() const {
  return !options_.budgets.ram_bytes &&
         allocator_.usage(Tier::kRam).used_bytes > std::max(ram_claim_.ceiling(), least_ram_bytes_);
}

void Budgeter::measure_ram() {
  if (!ram_claim_.is_short(ram_watch_.free_bytes() / ranks_)) return;
  // The watch may be out of date, and what is missing may be only holes.
  if (!ram_claim_.is_short(ram_watch_.look().available_bytes / ranks_)) return;
  const std::size_t free_bytes = ram_watch_.trim().available_bytes / ranks_;
  if (!ram_claim_.is_short(free_bytes)) return;
  ram_claim_.give_way(free_bytes, allocator_.usage(Tier::kRam).used_bytes);
  ram_must_shrink_ = holds_too_much_ram();
}

void Budgeter::measure() {
  if (!options_.budgets.ram_bytes) measure_ram();
  if (gpu_is_automatic()) gpu_claim_.observe(gpu_room(), allocator_.usage(Tier::kGpu).used_bytes);
}

void Budgeter::observe_card() const {
  if (processors_.gpu() != nullptr && !gpu_is_automatic())
    std::ignore = processors_.gpu()->memory();
}

bool Budgeter::is_outdated(bool may_grow) const {
  if (ram_must_shrink_) return true;
  const auto learned = gpu_claim_.budget();
  if (!learned || learned == refused_gpu_bytes_) return false;
  const std::size_t wanted = std::max(*learned, least_gpu_bytes_);
  const Allocator::Usage usage = allocator_.usage(Tier::kGpu);
  if (wanted + gpu_claim_.tolerance() < std::min(usage.used_bytes, usage.limit_bytes)) return true;
  return may_grow && spills_from_gpu_ && wanted > usage.limit_bytes + usage.limit_bytes / 16;
}

bool Budgeter::offloads_activations(Offloading choice) {
  if (choice != Offloading::kWhenShort) {
    return choice == Offloading::kAlways;
  }
  if (processors_.gpu() == nullptr) {
    const auto [total_bytes, free_bytes] = ram_watch_.look();
    return free_bytes < total_bytes / 10 || !ram_claim_.has_room_for_a_pass(free_bytes / ranks_);
  }
  // It stays on, because the caller's cache hides how much memory later passes leave free.
  if (!offloads_activations_) {
    const std::size_t ours = allocator_.usage(Tier::kGpu).used_bytes;
    const std::size_t total =
        saturating_sub(supply(Tier::kGpu, {}).total_bytes, gpu_off_limits_bytes_);
    offloads_activations_ = (gpu_is_automatic() && spills_from_gpu_) ||
                            saturating_sub(gpu_room(), ours) < saturating_sub(total, ours) / 2;
  }
  return offloads_activations_;
}

std::size_t Budgeter::process_peak_bytes(Tier tier) const {
  if (tier == Tier::kRam) return peak_resident_bytes();
  return processors_.gpu() != nullptr ? processors_.gpu()->process_peak_bytes() : 0;
}

}  // namespace overspill
