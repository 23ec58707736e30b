#include "engine/pool_core.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "engine/waiting.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// How many uses ahead the store is told about. Its window is the tighter limit.
constexpr std::size_t kForecastLength = 192;

// Given that `ids` found no room: whether the window is smaller than planned, because weights that
// were leased at the last arrangement could not make way for it.
bool is_window_cramped(Store& store, const Placement& placement, std::span<const ExtentId> ids) {
  std::size_t bytes = 0;
  for (const ExtentId id : ids) bytes += store.streamed(id) ? padded(store.bytes(id)) : 0;
  return bytes <= placement.window_bytes && !store.window_in_use();
}

// That of the ids, but the weights of a block trade places so that they come as it fetches them.
std::vector<ParameterId> likely_order(const Member& member) {
  std::vector<ParameterId> order(member.parameters.size());
  std::iota(order.begin(), order.end(), 0);
  if (!member.decodes) return order;
  std::vector<bool> is_placed(order.size());
  for (std::vector<ParameterId> ids : member.options.blocks) {
    std::erase_if(ids, [&](ParameterId id) {
      return is_placed[id] || member.parameters[id].arranged.is_left_out_of_blocks;
    });
    auto place = ids.begin();
    for (const std::size_t position : member.order_within(ids)) {
      is_placed[*place] = true;
      order[*place++] = ids[position];
    }
  }
  return order;
}

}  // namespace

std::shared_ptr<Member> PoolCore::admit() {
  // A forked child has none of the threads that leaving would wait for.
  std::shared_ptr<Member> member(new Member, [self = shared_from_this()](Member* leaving) {
    if (self->permits_.in_forked_child()) return;
    const auto errand = [core = self.get(), leaving](Permit& permit) {
      const std::unique_ptr<Member> owner(leaving);
      core->dismiss(permit, *owner);
    };
    wait_hooks.run_unlocked([&] { capture_error([&] { self->permits_.run_soon(errand); }); });
  });
  member->at_joining = processors().recorder().counters();
  const Permit permit(permits_);
  members_.push_back(member.get());
  return member;
}

void PoolCore::dismiss(Permit& permit, Member& member) {
  std::erase(members_, &member);
  std::vector<ExtentId> extents = member.extents();
  if (extents.empty()) return;
  tiers_.remove(permit, member, extents);
  if (!members_.empty()) return rearrange_soon();
  // No pass will come, so the window and the cache are freed now.
  permit.exclude_others();
  extents = tiers_.activations().shed_all(0);
  permit.wait([&] { store().remove(extents); });
  arrange(permit);
}

void PoolCore::arrange(Permit& permit) {
  permit.exclude_others();
  is_outdated_ = is_outdated_after_pass_ = false;
  arrange(permit, tiers_.draw_up(members_));
}

void PoolCore::arrange(Permit& permit, Tiers::Blueprint blueprint) {
  ++arrangements_;  // One that fails may have moved things too.
  tiers_.arrange(permit, members_, std::move(blueprint));
  is_outdated_ = is_outdated_after_pass_ = false;
  std::vector<ExtentId> order;
  for (const Member* member : members_) {
    if (member->options.holds_state) continue;
    for (const ParameterId id : likely_order(*member)) {
      const Parameter& each = member->parameters[id];
      if (!each.has_weight() || each.arranged.is_read_in_parts) continue;
      if (store().streamed(each.weight)) order.push_back(each.weight);
    }
  }
  forecast_.seed(order);
}

bool PoolCore::wants_to_adapt(bool pass_is_over) {
  return is_outdated_ || (pass_is_over && is_outdated_after_pass_) ||
         tiers_.budgeter().is_outdated(pass_is_over);
}

void PoolCore::adapt(Permit& permit, bool pass_is_over) {
  tiers_.budgeter().measure();
  const bool is_called_for = wants_to_adapt(pass_is_over);
  if (!tiers_.is_in_disarray() && (!is_called_for || permit.is_any_request_open())) return;
  try {
    arrange(permit);
  } catch (const Error&) {
    // The change was only an improvement, so the caller goes on if the earlier arrangement holds.
    if (tiers_.is_in_disarray()) throw;
    permit.wait([this] { store().drain(); });  // Throws again a failure that has lost data.
  }
}

void PoolCore::resume_training(Permit& permit) {
  if (std::ranges::none_of(members_, &Member::pauses_training)) return;
  permit.exclude_others();
  std::map<Member*, DecodingSwitch> before;
  for (Member* member : members_) {
    if (!member->pauses_training()) continue;
    before.emplace(member, member->decoding);
    member->decoding.interrupt();
  }
  try {
    arrange(permit);
  } catch (...) {
    for (Member* member : members_) {
      if (before.contains(member)) member->decoding = before.at(member);
    }
    throw;
  }
}

bool PoolCore::begin_pass(Member& member, const Pass& pass) {
  Budgeter& budgeter = tiers_.budgeter();
  budgeter.measure();
  if (!(pass.with_gradients ? member.has_trained : member.has_run)) {
    budgeter.gpu_claim().meet_model(pass.with_gradients);
  }
  if (member.options.turn) {
    std::vector<Turn*> turns;
    for (Member* each : members_) {
      if (auto& turn = each->options.turn) turns.push_back(&*turn);
    }
    if (take_turn(*member.options.turn, turns)) rearrange_soon();
  }
  member.has_run = true;
  member.has_trained |= pass.with_gradients;
  return budgeter.gpu_claim().begin_pass(pass, !budgeter.spills_from_gpu());
}

bool PoolCore::conclude_pass(Permit& permit) {
  if (!std::exchange(backward_has_run_, false)) return false;
  tiers_.budgeter().measure();
  tiers_.budgeter().observe_card();
  tiers_.budgeter().gpu_claim().conclude();
  const std::vector<ExtentId> unused = tiers_.activations().shed_idle();
  if (!unused.empty()) {
    permit.wait([&] { store().remove(unused); });
    rearrange_after_pass();
  }
  return true;
}

std::vector<Lease> PoolCore::lease(Permit& permit, Member& member, std::span<const ExtentId> ids,
                                   bool write, Context context, const std::string& name) {
  if (write || context.backward || member.options.holds_state) resume_training(permit);
  if (tiers_.is_in_disarray()) arrange(permit);
  for (const ExtentId id : ids) {
    if (!store().streamed(id)) continue;
    reclaim_window();
    tiers_.restore_window(permit);
    forecast_.observe(id, context.backward);
  }
  backward_has_run_ |= context.backward;
  Budgeter& budgeter = tiers_.budgeter();
  if (context.backward && budgeter.gpu_claim().measuring()) budgeter.measure();
  reporter_.note_activity(member, context.backward);
  reporter_.mark_compute(context.stream, "");
  const auto addresses = acquire(permit, ids, write, context);
  reporter_.mark_compute(context.stream, name);
  reporter_.note_activity(member);

  std::vector<Lease> leases;
  leases.reserve(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    // The member keeps the pool alive.
    leases.emplace_back(addresses[i], [this, owner = member.shared_from_this(), id = ids[i], write,
                                       context, holder = std::this_thread::get_id()](void*) {
      if (permits_.in_forked_child()) return;
      store().release(id, write, context.stream);
      leaseholders_.end(holder);
    });
  }
  return leases;
}

Holding PoolCore::hold(Permit& permit, Member& member, std::vector<ExtentId> ids,
                       std::optional<Stream> stream, const std::string& name) {
  Holding holding;
  reporter_.note_activity(member);
  for (const std::byte* address : acquire(permit, ids, false, {stream.value_or(0)})) {
    holding.addresses.push_back(reinterpret_cast<std::uintptr_t>(address));
  }
  holding.arrangement = arrangements_;
  holding.lease = {nullptr, [this, owner = member.shared_from_this(), ids = std::move(ids), stream,
                             holder = std::this_thread::get_id()](void*) {
                     if (permits_.in_forked_child()) return;
                     store().release_together(ids, stream);
                     for (std::size_t i = 0; i < ids.size(); ++i) leaseholders_.end(holder);
                   }};
  if (stream) reporter_.mark_compute(*stream, name);
  return holding;
}

std::vector<std::byte*> PoolCore::acquire(Permit& permit, std::span<const ExtentId> ids, bool write,
                                          Context context) {
  bool has_rearranged = false;
  for (const auto since = Leaseholders::Clock::now();;) {
    const std::vector<ExtentId> upcoming = forecast_.next(kForecastLength);
    const auto attempt = leaseholders_.attempt(ids.size(), context.backward);
    try {
      return permit.wait([&] { return store().acquire(ids, write, context.stream, upcoming); });
    } catch (const BudgetError&) {
      leaseholders_.withdraw(attempt);
      if (!permit.stand_aside([&] { return leaseholders_.await_room(attempt, since); })) {
        if (std::exchange(has_rearranged, true) || permit.is_any_request_open() ||
            !is_window_cramped(store(), tiers_.present().placement, ids)) {
          throw;
        }
        arrange(permit);
      }
    } catch (...) {
      leaseholders_.withdraw(attempt);
      throw;
    }
    if (tiers_.is_in_disarray()) arrange(permit);
    reclaim_window();  // Another thread's pass may have borrowed it meanwhile.
    tiers_.restore_window(permit);
  }
}

void PoolCore::reclaim_window() {
  if (const auto give_back = std::exchange(give_window_back_, {})) give_back();
}

void PoolCore::prefetch(Permit& permit, std::span<const ExtentId> wanted) {
  tiers_.restore_window(permit);
  // A forecast that agrees looks further ahead. One that does not would hold on to the room.
  const std::vector<ExtentId> forecast = forecast_.next(kForecastLength);
  const bool agrees = std::ranges::mismatch(wanted, forecast).in1 == wanted.end();
  store().prefetch(agrees ? forecast : wanted);
}

void PoolCore::use_state(Permit& permit, Member& member) {
  member.state_is_in_use = true;
  if (!member.awaits_homes()) return;
  permit.exclude_others();
  Store::Homes homes;
  for (Parameter& each : member.parameters) {
    const std::vector<Tier> awaited = std::exchange(each.arranged.awaited_homes, {});
    for (std::size_t i = 0; i < std::min(awaited.size(), each.state.chunks.size()); ++i) {
      homes.emplace_back(each.state.chunks[i], awaited[i]);
    }
  }
  tiers_.occupy(permit, homes);
}

void PoolCore::note_step() {
  forecast_.observe_step();
  store().prefetch(forecast_.next(kForecastLength));
  processors().recorder().count_step();
}

void PoolCore::await_background_work(Permit& permit) {
  if (!store().is_updating()) return permit.wait([this] { store().drain(); });
  StallMeter meter(processors(), 0);
  permit.wait([this] { store().drain(); });
  meter.charge(StallMeter::Reason::kUpdate, "the last step");
  for (Member* member : members_) {
    if (member->state_is_in_use) reporter_.note_activity(*member);
  }
}

void PoolCore::check_address(Address address, const std::string& name) {
  if (address.tier == Tier::kRam || address.tier == processors().compute_tier()) return;
  throw Error("the values of " + name + " must be in RAM or on the engine's GPU");
}

}  // namespace overspill
