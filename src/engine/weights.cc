#include "engine/weights.h"

#include <algorithm>
#include <utility>

#include "engine/decoder.h"
#include "engine/pool_core.h"
#include "overspill/error.h"

namespace overspill {

std::vector<Lease> Weights::fetch_block(std::size_t block, Context context) {
  Permit permit(pool_.permits(), member_.values, Booking::kUse);
  if (context.with_gradients || context.backward) decoder_.stop(permit);
  pool_.adapt(permit, false);
  const std::vector<ParameterId>& ids = member_.block(block);
  std::vector<Lease> leases(ids.size());
  std::vector<std::size_t> positions;
  std::vector<ExtentId> weights;
  std::string name;
  for (const std::size_t i : member_.order_within(ids)) {
    const Parameter& each = member_.parameters[ids[i]];
    if (!each.has_weight() || each.arranged.is_left_out_of_blocks) continue;
    if (member_.splits && each.arranged.is_split) continue;
    member_.note_forward_use(member_.owned(ids[i]));
    positions.push_back(i);
    weights.push_back(each.weight);
    // A block is called by the part of their names that its weights share.
    if (weights.size() == 1) name = each.name;
    name.erase(std::ranges::mismatch(name, each.name).in1, name.end());
  }
  if (name.ends_with('.')) name.pop_back();
  auto fetched =
      pool_.lease(permit, member_, weights, false, context, name.empty() ? "block" : name);
  for (std::size_t i = 0; i < fetched.size(); ++i) leases[positions[i]] = std::move(fetched[i]);
  return leases;
}

Holding Weights::hold_resident(const std::vector<ParameterId>& ids, std::optional<Stream> stream,
                               const std::string& name) {
  Permit permit(pool_.permits(), member_.values, Booking::kUse);
  if (stream) pool_.adapt(permit, false);
  std::vector<std::size_t> positions;
  std::vector<ExtentId> weights;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const Parameter& each = member_.owned(ids[i]);
    if (each.arranged.is_read_in_parts || pool_.store().streamed(each.weight)) continue;
    positions.push_back(i);
    weights.push_back(each.weight);
  }
  Holding holding = pool_.hold(permit, member_, std::move(weights), stream, name);
  const auto held = std::exchange(holding.addresses, std::vector<std::uintptr_t>(ids.size()));
  for (std::size_t i = 0; i < held.size(); ++i) holding.addresses[positions[i]] = held[i];
  return holding;
}

std::optional<std::vector<Lease>> Weights::fetch_together(const std::vector<ParameterId>& ids,
                                                          Stream stream) {
  Permit permit(pool_.permits(), member_.values, Booking::kUse);
  pool_.adapt(permit, false);
  std::vector<ExtentId> weights;
  for (const ParameterId id : ids) {
    const Parameter& each = member_.owned(id);
    if (each.arranged.is_read_in_parts) return std::nullopt;
    if (pool_.store().streamed(each.weight)) weights.push_back(each.weight);
  }
  std::size_t bytes = 0;
  for (const ExtentId id : weights) bytes += padded(pool_.store().bytes(id));
  if (bytes > pool_.tiers().present().placement.window_bytes) return std::nullopt;
  try {
    return pool_.lease(permit, member_, weights, false, {stream}, "pieces");
  } catch (const BudgetError&) {
    return std::nullopt;
  }
}

void Weights::prefetch_blocks(std::span<const std::size_t> blocks) {
  Permit permit(pool_.permits());
  std::vector<ExtentId> wanted;
  for (const std::size_t block : blocks) {
    for (const ParameterId id : member_.block(block)) {
      const ExtentId weight = member_.owned(id).weight;
      if (pool_.store().streamed(weight)) wanted.push_back(weight);
    }
  }
  pool_.prefetch(permit, wanted);
}

Lease Weights::fetch(ParameterId id, Access access, Context context) {
  Permit permit(pool_.permits(), member_.values,
                access == Access::kRead ? Booking::kUse : Booking::kChange);
  Parameter& parameter = member_.owned(id);
  if (access != Access::kRead) parameter.check_changeable();
  if (access != Access::kRead && parameter.arranged.is_split) permit.interrupt_request();
  member_.note_forward_use(parameter);
  if (parameter.arranged.is_read_in_parts && !decoder_.make_room_for_whole(permit, access)) {
    return nullptr;
  }
  auto leases = pool_.lease(permit, member_, {&parameter.weight, 1}, access != Access::kRead,
                            context, parameter.name);
  if (access == Access::kWrite) parameter.state.has_master_extra = false;
  return std::move(leases.front());
}

void Weights::write(ParameterId id, Address from, Stream stream) {
  Permit permit(pool_.permits(), member_.values, Booking::kChange);
  Tiers& tiers = pool_.tiers();
  Parameter& parameter = member_.parameter(id);
  if (!parameter.awaits_weight) parameter.check_changeable();
  pool_.check_address(from, parameter.name);
  if (parameter.external) throw Error("the engine has no weight for " + parameter.name);
  if (parameter.arranged.is_split) permit.interrupt_request();
  permit.wait([&] { tiers.processors().synchronize(stream); });
  if (parameter.arranged.is_read_in_parts || parameter.awaits_weight) permit.exclude_others();
  if (parameter.arranged.is_read_in_parts) permit.wait([&] { tiers.records().forget(); });
  if (parameter.awaits_weight) {
    tiers.occupy(permit, {{parameter.weight, parameter.arranged.weight_home}});
  }
  const ExtentId weight = parameter.weight;
  const std::size_t bytes = parameter.bytes();
  permit.wait([&] { tiers.store().write(weight, 0, bytes, Place::of(from)); });
  parameter.awaits_weight = parameter.is_torn = parameter.state.has_master_extra = false;
}

bool Weights::is_as_loaded(ParameterId id) const {
  const Permit permit(pool_.permits(), member_.values, Booking::kUse);
  const Parameter& parameter = member_.owned(id);
  // One that was packed as it loaded has no source, but cannot have changed either.
  return parameter.dtype == DType::kByte || pool_.store().matches_source(parameter.weight);
}

bool Weights::is_resident(ParameterId id) const {
  const Permit permit(pool_.permits());
  return !pool_.store().streamed(member_.owned(id).weight);
}

}  // namespace overspill
