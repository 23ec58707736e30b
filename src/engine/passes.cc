// Keeping the arrangement in step with what the caller's passes need.

#include <utility>

#include "engine/engine_impl.h"
#include "overspill/error.h"

namespace overspill {

bool Engine::begin_pass(const Pass& pass) {
  const auto turn = impl_->take_turn();
  Tiers& tiers = impl_->tiers;
  const bool concludes = std::exchange(impl_->backward_has_run, false);
  tiers.measure_gpu();
  if (concludes) tiers.gpu_share().conclude();
  const bool measures = tiers.gpu_share().begin_pass(pass, !tiers.spills_from_gpu());
  impl_->adapt(concludes);
  return measures;
}

void Engine::note_out_of_memory() {
  const auto turn = impl_->take_turn();
  impl_->tiers.gpu_share().note_out_of_memory();
}

void Engine::Impl::conclude_pass() {
  if (!std::exchange(backward_has_run, false)) return;
  tiers.measure_gpu();
  tiers.gpu_share().conclude();
  adapt(true);
}

void Engine::Impl::adapt(bool pass_is_over) {
  tiers.measure_gpu();
  if (window_is_short || (pass_is_over && activations_spilled) ||
      tiers.gpu_budget_is_outdated(pass_is_over)) {
    try {
      arrange();
    } catch (const BudgetError&) {
      // The other tiers have no room for the change, and the present arrangement may still do.
      tiers.restore_window();
    }
  }
}

}  // namespace overspill
