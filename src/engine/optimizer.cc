// The optimizer's step, and reading and writing what it keeps.

#include <algorithm>
#include <utility>

#include "engine/engine_impl.h"
#include "overspill/error.h"
#include "store/snapshot.h"

namespace overspill {
namespace {

void check_step(const Parameter& parameter, const ParameterStep& step) {
  parameter.check_whole();
  const bool continues = step.hyperparameters.step > 1 || step.hyperparameters.continues;
  if (step.hyperparameters.step < 1 || (continues && !parameter.has_moments)) {
    throw Error("cannot take step " + std::to_string(step.hyperparameters.step) + " of " +
                parameter.name + ": steps count from 1, or from optimizer state that was loaded");
  }
  if (parameter.external ? step.weight.pointer == nullptr || step.gradient.pointer == nullptr
                         : parameter.awaits_weight) {
    throw Error("cannot update " + parameter.name + " without its weight and gradient");
  }
}

}  // namespace

void Engine::step(std::span<const ParameterStep> steps, Stream stream) {
  const auto turn = impl_->take_turn();
  Store& store = impl_->tiers.store();
  std::vector<ParameterId> ids;
  for (const ParameterStep& step : steps) {
    check_step(impl_->parameter(step.id), step);
    ids.push_back(step.id);
  }
  impl_->prepare_training(ids, true);
  impl_->conclude_pass();
  // A full disk is found now, while nothing has changed.
  for (const ParameterId id : ids) {
    const Parameter& parameter = impl_->parameters[id];
    if (!parameter.external) store.reserve_space(parameter.weight);
    for (const ExtentId chunk : parameter.state) store.reserve_space(chunk);
  }

  // The caller can see these weights without asking the engine first.
  bool exposed = false;
  for (const ParameterId id : ids) {
    Parameter& parameter = impl_->parameters[id];
    exposed |=
        parameter.external || store.leased(parameter.weight) || store.leased(parameter.gradient);
    if (!parameter.external && !parameter.has_gradient_values) {
      impl_->rewrite_gradient(parameter, nullptr, stream);
    }
  }
  impl_->mark_compute(stream, "");
  if (exposed) impl_->tiers.processors().synchronize(stream);
  store.prefetch({});

  std::vector<ParameterStep> ordered(steps.begin(), steps.end());
  // The host's part takes far longer than the GPU's, so it must not wait for those launches.
  std::ranges::sort(ordered, {}, [&](const ParameterStep& step) {
    const Parameter& parameter = impl_->parameters[step.id];
    return std::pair(store.home(parameter.state.front()) == Tier::kGpu, parameter.first_use);
  });
  for (const ParameterStep& step : ordered) {
    Parameter& parameter = impl_->parameters[step.id];
    Update update{parameter.name,
                  impl_->tiers.state_layout(parameter),
                  parameter.weight,
                  parameter.gradient,
                  parameter.state,
                  adamw_coefficients(step.hyperparameters, parameter.gradient_scale,
                                     parameter.has_master_extra && !step.weight_was_edited)};
    update.coefficients.noise_position = noise_position(step.position, step.hyperparameters.step);
    if (parameter.external) {
      update.weight = Place::of(step.weight);
      update.gradient = Place::of(step.gradient);
    }
    store.mark_spent(parameter.gradient);
    impl_->tiers.updater().submit(std::move(update));
    parameter.has_moments = parameter.has_master_extra = true;
  }

  impl_->uses_at_last_step = impl_->uses;
  impl_->forecast.observe_step();
  store.prefetch(impl_->forecast.next(kForecastLength));
  impl_->note_activity();
  impl_->tiers.processors().recorder().count_step();
  if (exposed) {
    StallMeter meter(impl_->tiers.processors(), stream);
    store.drain();
    meter.charge(StallMeter::Reason::kUpdate, "this step");
  }
  impl_->note_activity();
}

std::size_t Engine::state_bytes() const {
  const auto turn = impl_->take_turn();
  return impl_->tiers.state_bytes();
}

void Engine::write(ParameterId id, Field field, Address from, Stream stream) {
  const auto turn = impl_->take_turn();
  Store& store = impl_->tiers.store();
  Parameter& parameter = impl_->parameter(id);
  impl_->check_address(from, parameter.name);
  impl_->tiers.processors().synchronize(stream);
  if (field == Field::kWeight) {
    if (parameter.external) throw Error("the engine has no weight for " + parameter.name);
    if (impl_->tiers.is_read_in_parts(id)) impl_->tiers.records().forget();
    if (parameter.awaits_weight) impl_->tiers.admit(id, parameter);
    store.write(parameter.weight, 0, parameter.bytes(), Place::of(from));
    parameter.awaits_weight = parameter.is_torn = parameter.has_master_extra = false;
    return;
  }

  impl_->prepare_training({&id, 1}, true);
  const StateLayout layout = impl_->tiers.state_layout(parameter);
  for (std::size_t chunk = 0; chunk < layout.chunks(); ++chunk) {
    const auto [offset, element_bytes] = layout.slice_of(field, chunk);
    if (element_bytes == 0) return;
    store.write(parameter.state[chunk], offset, layout.elements_in(chunk) * element_bytes,
                Place::of(from) + chunk * layout.chunk_elements * element_bytes);
  }
  parameter.has_moments |= field != Field::kMasterExtra;
  parameter.has_master_extra |= field == Field::kMasterExtra;
}

std::shared_ptr<void> Engine::snapshot(std::span<const ParameterId> ids, Field field,
                                       const std::string& folder) {
  const auto turn = impl_->take_turn();
  std::size_t total = 0;
  for (const ParameterId id : ids) {
    const Parameter& parameter = field == Field::kWeight ? impl_->owned(id) : impl_->parameter(id);
    parameter.check_whole();
    if (field != Field::kWeight && !parameter.has_moments) {
      throw Error(parameter.name + " has no optimizer state yet");
    }
    total +=
        parameter.elements * impl_->tiers.state_layout(parameter).slice_of(field, 0).element_bytes;
  }

  SnapshotWriter writer(total, folder.empty() ? impl_->tiers.named_folder() : folder);
  for (const ParameterId id : ids) {
    const Parameter& parameter = impl_->parameters[id];
    const StateLayout layout = impl_->tiers.state_layout(parameter);
    for (std::size_t chunk = 0; chunk < layout.chunks(); ++chunk) {
      const auto [offset, element_bytes] = layout.slice_of(field, chunk);
      std::vector<std::byte> piece(layout.elements_in(chunk) * element_bytes);
      if (!piece.empty() && (field != Field::kMasterExtra || parameter.has_master_extra)) {
        impl_->tiers.store().read(
            field == Field::kWeight ? parameter.weight : parameter.state[chunk], offset,
            piece.size(), Place::of(Address{piece.data()}));
      }
      writer.append(piece.data(), piece.size());
    }
  }
  return writer.finish();
}

}  // namespace overspill
