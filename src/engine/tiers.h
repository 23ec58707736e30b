#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/parameter.h"
#include "optim/updater.h"
#include "overspill/engine.h"
#include "plan/budget.h"
#include "plan/staging.h"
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

  void release_window();
  void restore_window();

  [[nodiscard]] StateLayout state_layout(const Parameter& parameter) const {
    return {parameter.elements, parameter.dtype, staging_.chunk_elements()};
  }
  [[nodiscard]] const std::vector<std::vector<ParameterId>>& blocks() const {
    return options_.blocks;
  }
  [[nodiscard]] Caching caching() const { return caching_; }
  Machine& machine() { return machine_; }
  Allocator& allocator() { return allocator_; }
  DiskQueue& disk() { return disk_; }
  Scratch& scratch() { return scratch_; }
  Store& store() { return store_; }
  // Exists once an arrangement has included optimizer state.
  Updater& updater() { return *updater_; }

 private:
  [[nodiscard]] Workload workload_of(const std::vector<Parameter>& parameters) const;
  [[nodiscard]] Supply supply(Tier tier, const std::vector<Parameter>& parameters) const;
  [[nodiscard]] std::size_t budget(Tier tier, const std::vector<Parameter>& parameters) const;
  Staging settle_staging(const std::vector<Parameter>& parameters);
  void check_room(const std::vector<Parameter>& parameters, const Placement& placement,
                  std::size_t staging_bytes);

  EngineOptions options_;
  Caching caching_;
  Machine machine_;
  Allocator allocator_;
  Scratch scratch_;
  DiskQueue disk_;
  Staging staging_;
  BufferPool transfer_buffers_;
  Mover mover_;
  Store store_;
  std::unique_ptr<Updater> updater_;
  Placement placement_;
  bool window_released_ = false;
};

}  // namespace overspill
