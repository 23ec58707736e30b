// Keeping the arrangement in step with what the caller's passes need.

#include <utility>

#include "engine/engine_impl.h"
#include "overspill/error.h"

namespace overspill {

bool Engine::begin_pass(const Pass& pass) {
  const auto turn = impl_->take_turn();
  Budgeter& budgeter = impl_->tiers.budgeter();
  const bool concludes = std::exchange(impl_->backward_has_run, false);
  budgeter.measure_gpu();
  if (concludes) impl_->learn_from_pass();
  const bool measures = budgeter.gpu_share().begin_pass(pass, !budgeter.spills_from_gpu());
  impl_->consider_decoding(pass);
  impl_->adapt(concludes);
  return measures;
}

void Engine::note_out_of_memory() {
  const auto turn = impl_->take_turn();
  impl_->tiers.budgeter().gpu_share().note_out_of_memory();
}

void Engine::Impl::conclude_pass() {
  if (!std::exchange(backward_has_run, false)) return;
  tiers.budgeter().measure_gpu();
  learn_from_pass();
  adapt(true);
}

void Engine::Impl::learn_from_pass() {
  tiers.budgeter().gpu_share().conclude();
  pool_has_changed |= tiers.activations().shrink_if_idle();
}

void Engine::Impl::adapt(bool pass_is_over) {
  tiers.budgeter().measure_gpu();
  const bool is_called_for = window_is_short || (pass_is_over && pool_has_changed) ||
                             tiers.budgeter().gpu_budget_is_outdated(pass_is_over);
  if (!tiers.is_in_disarray() && (!is_called_for || has_open_request())) return;
  try {
    arrange();
  } catch (const Error&) {
    // The change was only an improvement, so the caller goes on if the earlier arrangement holds.
    if (tiers.is_in_disarray()) throw;
    tiers.store().drain();  // Throws again a failure that has lost data.
  }
}

}  // namespace overspill
