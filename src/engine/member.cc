#include "engine/member.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "overspill/error.h"

namespace overspill {

std::vector<ExtentId> Parameter::extents() const {
  std::vector<ExtentId> all = state.chunks;
  if (has_weight()) all.insert(all.end(), {weight, gradient});
  return all;
}

void Parameter::check_whole() const {
  if (!is_torn) return;
  throw Error(name +
              " is unusable, because a resume failed while it was being loaded. Resume from "
              "another checkpoint, or load the model again.");
}

void Parameter::check_changeable() const {
  if (dtype == DType::kByte)
    throw Error(name + " is quantized, so it cannot be trained or changed");
}

void Member::describe(std::span<const ParameterSpec> specs, Blocks blocks) {
  for (const ParameterSpec& spec : specs) {
    if (spec.elements == 0)
      throw Error(spec.name + " has no elements, so there is nothing to keep");
  }
  const std::size_t first = parameters.size();
  const auto has_weight = [&](ParameterId id) {
    if (id < first) return parameters[id].has_weight();
    return id - first < specs.size() && !specs[id - first].external;
  };
  for (const auto& each : blocks) {
    std::set<ParameterId> seen;
    for (const ParameterId id : each) {
      if (has_weight(id) && seen.insert(id).second) continue;
      throw Error("a block names parameter " + std::to_string(id) +
                  ", which is unknown, external or named twice");
    }
  }
  options.blocks = std::move(blocks);
  for (const ParameterSpec& spec : specs) {
    Parameter& added = parameters.emplace_back();
    added.name = spec.name;
    added.elements = spec.elements;
    added.dtype = spec.dtype;
    added.external = spec.external;
    added.is_late = has_joined;
    added.awaits_weight = !spec.external && spec.source.empty();
    added.first_use = uses_at_last_step = ++uses;
  }
}

Parameter& Member::parameter(ParameterId id) {
  if (id >= parameters.size() || parameters[id].elements == 0) {
    throw Error("there is no parameter " + std::to_string(id));
  }
  return parameters[id];
}

Parameter& Member::owned(ParameterId id) {
  Parameter& found = parameter(id);
  if (found.external || found.awaits_weight)
    throw Error("the engine has no weight for " + found.name);
  return found;
}

const std::vector<ParameterId>& Member::block(std::size_t index) const {
  if (index >= options.blocks.size()) throw Error("there is no block " + std::to_string(index));
  return options.blocks[index];
}

std::vector<std::size_t> Member::order_within(std::span<const ParameterId> ids) const {
  std::vector<std::size_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  if (!decodes) return order;
  std::ranges::sort(order, {}, [&](std::size_t position) {
    return std::pair(SIZE_MAX - parameters[ids[position]].bytes(), position);
  });
  return order;
}

std::span<const RecordTable> Member::tables() const {
  return options.decoding ? options.decoding->tables : std::span<const RecordTable>();
}

std::vector<ExtentId> Member::extents() const {
  std::vector<ExtentId> all;
  for (const Parameter& each : parameters) {
    std::ranges::copy(each.extents(), std::back_inserter(all));
  }
  return all;
}

void Member::note_forward_use(Parameter& used) {
  used.check_whole();
  if (used.first_use <= uses_at_last_step) used.first_use = ++uses;
}

bool Member::awaits_homes() const {
  return std::ranges::any_of(parameters,
                             [](const auto& each) { return !each.arranged.awaited_homes.empty(); });
}

bool Member::trains_own_weights() const {
  return std::ranges::any_of(parameters,
                             [](const auto& each) { return each.trainable && !each.is_late; });
}

bool Member::wants_to_decode() const {
  return options.decoding && decoding.is_on() &&
         (decoding.pauses_training() || !trains_own_weights());
}

}  // namespace overspill
