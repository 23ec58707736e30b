// Saving to a checkpoint, and restoring from one.

#include "checkpoint/sections.h"
#include "engine/engine_impl.h"
#include "overspill/error.h"

namespace overspill {
namespace {

void add_segments(Scattered& to, const Parameter& parameter, const StateLayout& layout,
                  Field field) {
  if (field == Field::kWeight) {
    to.segments.push_back({parameter.bytes(), parameter.weight});
    return;
  }
  for (std::size_t chunk = 0; chunk < layout.chunks(); ++chunk) {
    const auto [offset, element_bytes] = layout.slice_of(field, chunk);
    to.segments.push_back(
        {layout.elements_in(chunk) * element_bytes, parameter.state[chunk], offset});
  }
}

}  // namespace

std::vector<Scattered> Engine::Impl::locate(std::span<const Values> values, bool for_saving) {
  std::vector<Scattered> found;
  for (const Values& each : values) {
    Scattered& scattered = found.emplace_back(Scattered{each.name, {}});
    if (each.bytes_before > 0) scattered.segments.push_back({each.bytes_before});
    if (each.ids.empty()) {
      check_address(each.address, each.name);
      scattered.segments.push_back({.bytes = each.bytes, .memory = Place::of(each.address)});
    }
    for (const ParameterId id : each.ids) {
      const bool is_weight = each.field == Field::kWeight;
      const Parameter& held = is_weight ? owned(id) : parameter(id);
      if (is_weight && for_saving) held.check_whole();
      if (!is_weight && (for_saving ? !held.has_moments : held.state.empty())) {
        throw Error(held.name + " has no optimizer state yet");
      }
      const StateLayout layout = tiers.state_layout(held);
      if (for_saving && each.field == Field::kMasterExtra && !held.has_master_extra) {
        scattered.segments.push_back({held.elements * layout.extra_element_bytes()});
      } else {
        add_segments(scattered, held, layout, each.field);
      }
    }
    if (each.bytes_after > 0) scattered.segments.push_back({each.bytes_after});
  }
  return found;
}

std::vector<Section> Engine::save(std::span<const Values> values, CheckpointWriter* to,
                                  Stream stream) {
  const auto turn = impl_->take_turn();
  const auto scattered = impl_->locate(values, true);
  return impl_->tiers.section_stream(stream).write(scattered, to);
}

void Engine::restore(std::span<const Values> values, std::span<const Section> sections,
                     const CheckpointReader& from, Stream stream) {
  const auto turn = impl_->take_turn();
  const auto scattered = impl_->locate(values, false);
  if (sections.size() != values.size()) throw Error("each of the values needs one section");
  for (std::size_t i = 0; i < values.size(); ++i) {
    from.check_bounds(sections[i], values[i].name);
    if (sections[i].bytes != scattered[i].bytes()) {
      from.throw_damaged(values[i].name + " has the wrong size");
    }
  }
  SectionStream data = impl_->tiers.section_stream(stream);

  const auto each_parameter = [&](const auto& visit) {
    for (const Values& each : values) {
      for (const ParameterId id : each.ids) visit(impl_->parameters[id], each.field);
    }
  };
  each_parameter([](Parameter& parameter, Field field) {
    parameter.is_torn |= field == Field::kWeight;
    parameter.has_moments &= field == Field::kWeight;
    parameter.has_master_extra = false;
  });
  data.read(scattered, sections, from);
  each_parameter([](Parameter& parameter, Field field) {
    parameter.is_torn &= field != Field::kWeight;
    parameter.has_moments |= field == Field::kExpAvg;
    parameter.has_master_extra |= field == Field::kMasterExtra;
  });
}

void Engine::verify(std::span<const std::string> names, std::span<const Section> sections,
                    const CheckpointReader& from) {
  const auto turn = impl_->take_turn();
  if (sections.size() != names.size()) throw Error("each section needs a name");
  std::vector<Scattered> nowhere;
  for (std::size_t i = 0; i < names.size(); ++i) {
    from.check_bounds(sections[i], names[i]);
    nowhere.push_back({names[i], {{sections[i].bytes}}});
  }
  impl_->tiers.section_stream(0).read(nowhere, sections, from);
}

bool Engine::is_as_loaded(ParameterId id) const {
  const auto turn = impl_->take_turn();
  return impl_->tiers.store().matches_source(impl_->owned(id).weight);
}

}  // namespace overspill
