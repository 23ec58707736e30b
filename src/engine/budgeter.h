#pragma once

#include <cstddef>
#include <optional>

#include "memory/allocator.h"
#include "memory/ram_watch.h"
#include "placement/budget.h"
#include "placement/gpu_claim.h"
#include "placement/ram_claim.h"

namespace overspill {

// Says how much memory a pool may hold, from its options and from what the machine has free.
// Not thread-safe.
class Budgeter {
 public:
  Budgeter(const Processors& processors, const Allocator& allocator, const PoolOptions& options);

  [[nodiscard]] Supply supply(Tier tier, const Workload& workload) const;
  // The machine's other ranks hold as much as this one, and take as much of what is free.
  [[nodiscard]] Supply ram_supply(const Workload& workload) const;
  // Less what the workload reserves. Throws BudgetError.
  [[nodiscard]] std::size_t budget(Tier tier, const Workload& workload) const;

  // An arrangement is being tried with the present budgets, and then that it has been accepted.
  void note_attempt();
  void note_arrangement(const Workload& workload, bool spills_from_gpu);

  // The caller's passes will take this much more RAM, which an automatic budget is to leave free.
  void expect_in_ram(std::size_t callers_bytes);
  // Tells the automatic budgets how much room the caller is leaving now.
  void measure();
  // Shows the process's peak what is on the card, which `measure` does only for an automatic
  // budget.
  void observe_card() const;
  // Whether one of them now differs enough from the arrangement's to be worth moving for.
  [[nodiscard]] bool is_outdated(bool may_grow) const;
  // Whether activations should leave the compute tier.
  [[nodiscard]] bool offloads_activations(Offloading choice);

  // What is free on the card or ours already, within the process's allowance.
  [[nodiscard]] std::size_t gpu_room() const;
  // What an automatic GPU budget would go on holding, however much the caller took.
  [[nodiscard]] std::size_t gpu_floor() const;
  [[nodiscard]] bool spills_from_gpu() const { return spills_from_gpu_; }
  GpuClaim& gpu_claim() { return gpu_claim_; }
  // The most that the whole process has held, as the kernel or the driver counts it.
  [[nodiscard]] std::size_t process_peak_bytes(Tier tier) const;

 private:
  [[nodiscard]] std::size_t held_bytes(Tier tier, const Workload& workload) const;
  [[nodiscard]] bool gpu_is_automatic() const;
  void measure_ram();
  [[nodiscard]] bool holds_too_much_ram() const;

  const Processors& processors_;
  const Allocator& allocator_;
  const PoolOptions& options_;
  std::size_t ranks_ = ranks_on_machine();
  RamWatch ram_watch_;
  RamClaim ram_claim_;
  std::size_t least_ram_bytes_ = 0;
  bool ram_must_shrink_ = false;
  // Of the host's memory, if the GPU has none of its own.
  struct Division {
    std::size_t for_ram_bytes;
    std::size_t kept_from_gpu_bytes;
  };
  std::optional<Division> division_;
  // What must stay free on the card for the process to keep within its allowance.
  std::size_t gpu_off_limits_bytes_ = 0;
  GpuClaim gpu_claim_;
  std::size_t least_gpu_bytes_ = 0;
  std::optional<std::size_t> refused_gpu_bytes_;  // The other tiers had no room beside it.
  bool spills_from_gpu_ = false;
  bool offloads_activations_ = false;
};

}  // namespace overspill
