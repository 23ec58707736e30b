#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/parameter.h"
#include "optim/updater.h"
#include "overspill/engine.h"
#include "plan/budget.h"
#include "plan/gpu_share.h"
#include "plan/staging.h"
#include "store/activation_pool.h"
#include "store/store.h"

namespace overspill {

// The three tiers and the machinery between them, arranged to fit the budgets. Not thread-safe.
class Tiers {
 public:
  // Throws BudgetError or StorageError before allocating anything large.
  Tiers(Hardware hardware, EngineOptions options, const std::vector<Parameter>& parameters);

  // Plans homes for what `parameters` now need, and moves everything there. Throws BudgetError,
  // with nothing moved, if there is not enough memory or disk.
  void arrange(const std::vector<Parameter>& parameters);
  // Gives a weight that awaited its values the home that was planned for it.
  void admit(ParameterId id, const Parameter& parameter);

  // Tells an automatic GPU budget how much room the caller is leaving now.
  void measure_gpu();
  // Whether that budget now differs enough from the arrangement's to be worth moving for.
  [[nodiscard]] bool gpu_budget_is_outdated(bool may_grow) const;
  // Whether activations should leave the compute tier.
  [[nodiscard]] bool offloads_activations();

  void release_window();
  void restore_window();

  [[nodiscard]] StateLayout state_layout(const Parameter& parameter) const {
    return {parameter.elements, parameter.dtype, parameter.moments_dtype,
            staging_.chunk_elements()};
  }
  [[nodiscard]] const std::vector<std::vector<ParameterId>>& blocks() const {
    return options_.blocks;
  }
  [[nodiscard]] std::size_t state_bytes() const { return state_bytes_; }
  [[nodiscard]] bool spills_from_gpu() const { return spills_from_gpu_; }
  [[nodiscard]] Caching caching() const { return caching_; }
  Machine& machine() { return machine_; }
  Allocator& allocator() { return allocator_; }
  DiskQueue& disk() { return disk_; }
  Scratch& scratch() { return scratch_; }
  Store& store() { return store_; }
  ActivationPool& activations() { return activations_; }
  GpuShare& gpu_share() { return gpu_share_; }
  // Exists once an arrangement has included optimizer state.
  Updater& updater() { return *updater_; }

 private:
  [[nodiscard]] bool gpu_is_automatic() const;
  [[nodiscard]] std::size_t gpu_room() const;
  [[nodiscard]] Workload workload_of(const std::vector<Parameter>& parameters) const;
  [[nodiscard]] Supply supply(Tier tier, const std::vector<Parameter>& parameters) const;
  [[nodiscard]] std::size_t budget(Tier tier, const std::vector<Parameter>& parameters,
                                   const Workload& workload) const;
  Staging settle_staging(const std::vector<Parameter>& parameters);
  void check_room(const std::vector<Parameter>& parameters, const Placement& placement,
                  std::size_t staging_bytes);

  EngineOptions options_;
  Caching caching_;
  Machine machine_;
  // What must stay free on the card for the process to keep within its allowance.
  std::size_t gpu_off_limits_bytes_;
  GpuShare gpu_share_;
  Allocator allocator_;
  Scratch scratch_;
  DiskQueue disk_;
  Staging staging_;
  BufferPool transfer_buffers_;
  Mover mover_;
  Store store_;
  ActivationPool activations_;
  std::unique_ptr<Updater> updater_;
  Placement placement_;
  std::size_t state_bytes_ = 0;
  std::size_t least_gpu_bytes_ = 0;
  std::optional<std::size_t> refused_gpu_bytes_;  // A budget for which the other tiers lacked room.
  bool spills_from_gpu_ = false;
  bool window_released_ = false;
  bool offloads_activations_ = false;
};

}  // namespace overspill
