#pragma once

#include <memory>
#include <vector>

#include "checkpoint/sections.h"
#include "engine/budgeter.h"
#include "engine/engine.h"
#include "engine/parameter.h"
#include "engine/records.h"
#include "optim/updater.h"
#include "placement/arrangement.h"
#include "placement/staging.h"
#include "store/activation_pieces.h"
#include "store/store.h"

namespace overspill {

// The three tiers and the machinery between them, arranged to fit the budgets. Not thread-safe.
class Tiers {
 public:
  // Throws BudgetError or StorageError before allocating anything large.
  Tiers(Hardware hardware, EngineOptions options, const std::vector<Parameter>& parameters);

  // Where everything is to live, and within which limits.
  struct Plan {
    Workload workload;
    Placement placement;
    Store::Homes homes;
    std::size_t gpu_bytes = 0;
    std::size_t ram_bytes = 0;
    std::size_t state_bytes = 0;
    bool spills_from_gpu = false;
  };
  // Moves nothing. Throws BudgetError if there is not enough memory or disk.
  [[nodiscard]] Plan plan(const std::vector<Parameter>& parameters, bool for_decoding);
  // Moves everything there. If that throws, it goes back to the earlier plan.
  void arrange(Plan plan);
  // True if going back failed too. No data is lost, but nothing can be leased until it is arranged.
  [[nodiscard]] bool is_in_disarray() const { return in_disarray_; }
  // Gives a weight that awaited its values the home that was planned for it.
  void admit(ParameterId id, const Parameter& parameter);

  // Brings the store to rest, after the work on `stream`.
  SectionStream section_stream(Stream stream);

  void release_window();
  void restore_window();

  [[nodiscard]] Workload workload_of(const std::vector<Parameter>& parameters,
                                     bool for_decoding) const;
  [[nodiscard]] StateLayout state_layout(const Parameter& parameter) const {
    return {parameter.elements, parameter.dtype, parameter.moments_dtype,
            staging_.chunk_elements()};
  }
  [[nodiscard]] const std::vector<std::vector<ParameterId>>& blocks() const {
    return options_.blocks;
  }
  [[nodiscard]] bool may_decode() const { return options_.decoding.has_value(); }
  // Whether the present arrangement is for decoding.
  [[nodiscard]] bool decodes() const { return plan_.workload.decodes; }
  // Whether that leaves the weight to be read in parts, with no room to fetch it whole.
  [[nodiscard]] bool is_read_in_parts(ParameterId id) const { return read_in_parts_[id]; }
  // Whether it is, or else is better fetched by itself for each use.
  [[nodiscard]] bool is_left_out_of_blocks(ParameterId id) const { return left_out_of_blocks_[id]; }
  [[nodiscard]] std::size_t state_bytes() const { return plan_.state_bytes; }
  [[nodiscard]] std::size_t window_bytes() const { return plan_.placement.window_bytes; }
  [[nodiscard]] Caching caching() const { return caching_; }
  // The first scratch folder that the caller named, or "".
  [[nodiscard]] std::string named_folder() const {
    return options_.budgets.disk_folders.empty() ? "" : options_.budgets.disk_folders.front();
  }
  Processors& processors() { return processors_; }
  Allocator& allocator() { return allocator_; }
  DiskQueue& disk() { return disk_; }
  Scratch& scratch() { return scratch_; }
  Store& store() { return store_; }
  ActivationPieces& activations() { return activations_; }
  Records& records() { return records_; }
  Budgeter& budgeter() { return budgeter_; }
  // Exists once an arrangement has included optimizer state.
  Updater& updater() { return *updater_; }

 private:
  Staging settle_staging(const std::vector<Parameter>& parameters);
  void check_room(const std::vector<Parameter>& parameters, TierBytes needed);
  void carry_out(const Plan& plan);
  void open_window(std::size_t bytes);

  EngineOptions options_;
  Caching caching_;
  Processors processors_;
  Allocator allocator_;
  Budgeter budgeter_;
  Scratch scratch_;
  DiskQueue disk_;
  Staging staging_;
  StagingBuffers transfer_buffers_;
  Mover mover_;
  Store store_;
  ActivationPieces activations_;
  Records records_;
  std::unique_ptr<Updater> updater_;
  Plan plan_;
  std::vector<bool> read_in_parts_;
  std::vector<bool> left_out_of_blocks_;
  bool in_disarray_ = true;  // At first there is no plan to go back to.
  bool window_released_ = false;
};

}  // namespace overspill
