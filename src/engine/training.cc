// Making room for gradients and optimizer state.

#include <algorithm>
#include <utility>

#include "engine/engine_impl.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// Gives back the state that `leaving` has and `staying` does not.
void remove_other_state(Store& store, const std::vector<Parameter>& leaving,
                        const std::vector<Parameter>& staying) {
  for (std::size_t i = 0; i < leaving.size(); ++i) {
    if (leaving[i].state == staying[i].state) continue;
    for (const ExtentId chunk : leaving[i].state) store.remove(chunk);
  }
}

}  // namespace

std::vector<Parameter> Engine::Impl::as_trained(std::span<const ParameterId> ids, bool optimized,
                                                std::optional<DType> moments) {
  if (moments == DType::kFloat16) throw Error("moments must be fp32 or bf16");
  std::vector<Parameter> wanted = parameters;
  for (const ParameterId id : ids) {
    const DType moments_dtype = moments.value_or(parameter(id).moments_dtype);
    Parameter& each = wanted[id];
    each.trainable = true;
    if (!optimized) continue;
    if (each.moments_dtype != moments_dtype) each.forget_state();
    each.moments_dtype = moments_dtype;
    const StateLayout layout = tiers.state_layout(each);
    while (each.state.size() < layout.chunks()) {
      each.state.push_back(
          tiers.store().add(each.name + ".state", layout.bytes(each.state.size()), false));
    }
  }
  return wanted;
}

void Engine::Impl::prepare_training(std::span<const ParameterId> ids, bool optimized,
                                    std::optional<DType> moments) {
  const auto is_ready = [&](ParameterId id) {
    const Parameter& each = parameter(id);
    const bool keeps_layout = moments.value_or(each.moments_dtype) == each.moments_dtype;
    return each.trainable && (!optimized || (!each.state.empty() && keeps_layout));
  };
  if (std::ranges::all_of(ids, is_ready)) return;
  std::vector<Parameter> wanted = as_trained(ids, optimized, moments);
  Tiers::Plan plan = plan_for(wanted);
  // State of another layout goes only now that the new is known to fit, and makes room for it.
  remove_other_state(tiers.store(), parameters, wanted);
  for (const ParameterId id : ids) {
    if (parameters[id].state != wanted[id].state) parameters[id].forget_state();
  }
  try {
    arrange(std::move(plan));
  } catch (...) {
    remove_other_state(tiers.store(), wanted, parameters);
    throw;
  }
  std::ranges::move(wanted, parameters.begin());  // In place, since callers hold references.
}

void Engine::prepare_training(std::span<const ParameterId> ids, bool optimized,
                              std::optional<DType> moments) {
  const auto turn = impl_->take_turn();
  impl_->prepare_training(ids, optimized, moments);
}

void Engine::check_training(std::span<const ParameterId> ids, DType moments) {
  const auto turn = impl_->take_turn();
  impl_->plan_for(impl_->as_trained(ids, true, moments));
}

}  // namespace overspill
