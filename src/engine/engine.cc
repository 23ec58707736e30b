// An engine's life, and its weights.

#include <unistd.h>

#include <map>
#include <set>
#include <utility>

#include "engine/engine_impl.h"
#include "overspill/error.h"

namespace overspill {
namespace {

using OpenFiles = std::map<std::string, std::shared_ptr<File>>;

Source open_source(const ParameterSpec& spec, Caching caching, OpenFiles& files) {
  Source source{{}, spec.dtype};
  std::size_t elements = 0;
  for (const FileRange& range : spec.source) {
    auto& file = files[range.path];
    if (!file) file = File::open(range.path, caching);
    const std::size_t room = saturating_sub(file->size_bytes(), range.offset_bytes);
    if (range.elements > room / size_of(range.dtype)) {
      throw FormatError(range.path + " ends before " + spec.name + " does. Download it again.");
    }
    source.ranges.push_back({file, range.offset_bytes, range.elements, range.dtype});
    elements += range.elements;
  }
  if (!spec.source.empty() && elements != spec.elements) {
    throw FormatError(spec.name + " has " + std::to_string(spec.elements) + " elements, but " +
                      spec.source.front().path + " holds " + std::to_string(elements));
  }
  return source;
}

}  // namespace

std::vector<Parameter> describe_parameters(const std::vector<ParameterSpec>& specs,
                                           const EngineOptions& options) {
  std::vector<Parameter> parameters;
  for (const ParameterSpec& spec : specs) {
    if (spec.elements == 0)
      throw Error(spec.name + " has no elements, so there is nothing to keep");
    Parameter& parameter = parameters.emplace_back();
    parameter.name = spec.name;
    parameter.elements = spec.elements;
    parameter.dtype = spec.dtype;
    parameter.external = spec.external;
    parameter.awaits_weight = !spec.external && spec.source.empty();
  }
  for (const auto& block : options.blocks) {
    std::set<ParameterId> seen;
    for (const ParameterId id : block) {
      if (id >= specs.size() || specs[id].external || !seen.insert(id).second) {
        throw Error("a block names parameter " + std::to_string(id) +
                    ", which is unknown, external or named twice");
      }
    }
  }
  return parameters;
}

Engine::Impl::Impl(std::vector<ParameterSpec> specs, const EngineOptions& options,
                   Hardware hardware)
    : parameters(describe_parameters(specs, options)),
      tiers(std::move(hardware), options, parameters),
      process_(getpid()) {
  OpenFiles files;
  Store& store = tiers.store();
  for (std::size_t i = 0; i < specs.size(); ++i) {
    Parameter& added = parameters[i];
    added.weight =
        store.add(added.name, added.bytes(), true, open_source(specs[i], tiers.caching(), files));
    added.gradient = store.add(added.name + ".grad", added.bytes(), true);
    added.first_use = uses_at_last_step = ++uses;
  }
  for (const auto& [path, file] : files) any_source_buffered |= !file->direct();
  arrange();
}

bool Engine::Impl::in_forked_child() const { return getpid() != process_; }

std::unique_lock<std::mutex> Engine::Impl::take_turn() {
  if (in_forked_child()) {
    throw Error(
        "an offloaded model cannot be used in a forked process, such as a DataLoader worker. "
        "Use it in the process that made it.");
  }
  std::unique_lock lock(mutex_);
  request_ended_.wait(lock, [this] {
    return requester_ == std::thread::id() || requester_ == std::this_thread::get_id();
  });
  return lock;
}

std::uint64_t Engine::Impl::begin_request() {
  requester_ = std::this_thread::get_id();
  return ++requests_;
}

void Engine::Impl::end_request(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  if (!is_latest_request(number)) return;
  requester_ = {};
  request_ended_.notify_all();
}

Parameter& Engine::Impl::parameter(ParameterId id) {
  if (id >= parameters.size()) throw Error("there is no parameter " + std::to_string(id));
  return parameters[id];
}

Parameter& Engine::Impl::owned(ParameterId id) {
  Parameter& found = parameter(id);
  if (found.external || found.awaits_weight)
    throw Error("the engine has no weight for " + found.name);
  return found;
}

void Engine::Impl::check_address(Address address, const std::string& name) {
  if (address.tier == Tier::kRam || address.tier == tiers.processors().compute_tier()) return;
  throw Error("the values of " + name + " must be in RAM or on the engine's GPU");
}

Tiers::Plan Engine::Impl::plan_for(const std::vector<Parameter>& wanted) {
  const bool trains = std::ranges::any_of(wanted, &Parameter::trainable);
  return tiers.plan(wanted, decoding.is_on() && !trains);
}

void Engine::Impl::arrange() {
  window_is_short = pool_has_changed = false;
  arrange(plan_for(parameters));
}

void Engine::Impl::arrange(Tiers::Plan plan) {
  tiers.arrange(std::move(plan));
  window_is_short = pool_has_changed = false;
  std::vector<ExtentId> order;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Parameter& each = parameters[id];
    if (each.external || tiers.is_read_in_parts(id)) continue;
    if (tiers.store().streamed(each.weight)) order.push_back(each.weight);
  }
  forecast.seed(order);
}

std::vector<Lease> Engine::Impl::lease(std::span<const ExtentId> ids, bool write, Context context,
                                       const std::string& name) {
  if (tiers.is_in_disarray()) arrange();
  Store& store = tiers.store();
  for (const ExtentId id : ids) {
    if (!store.streamed(id)) continue;
    tiers.restore_window();
    forecast.observe(id, context.backward);
  }
  backward_has_run |= context.backward;
  if (context.backward && tiers.budgeter().gpu_share().measuring()) tiers.budgeter().measure_gpu();
  note_activity();
  mark_compute(context.stream, "");
  const auto addresses = store.acquire(ids, write, context.stream, forecast.next(kForecastLength));
  mark_compute(context.stream, name);
  note_activity();

  std::vector<Lease> leases;
  leases.reserve(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    leases.emplace_back(addresses[i],
                        [self = shared_from_this(), id = ids[i], write, context](void*) {
                          if (!self->in_forked_child())
                            self->tiers.store().release(id, write, context.stream);
                        });
  }
  return leases;
}

void Engine::Impl::note_forward_use(Parameter& parameter) {
  parameter.check_whole();
  if (parameter.first_use <= uses_at_last_step) parameter.first_use = ++uses;
}

Engine::Engine(std::vector<ParameterSpec> parameters, const EngineOptions& options)
    : Engine(std::move(parameters), options, Hardware::detect(options.gpu)) {}

// A forked child has none of the threads that destruction would wait for.
Engine::Engine(std::vector<ParameterSpec> parameters, const EngineOptions& options,
               Hardware hardware)
    : impl_(new Impl(std::move(parameters), options, std::move(hardware)), [](Impl* impl) {
        if (!impl->in_forked_child()) delete impl;
      }) {}

void Engine::check(const std::vector<ParameterSpec>& parameters, const EngineOptions& options) {
  const Tiers tiers(Hardware::detect(options.gpu), options,
                    describe_parameters(parameters, options));
}

std::vector<Lease> Engine::fetch_block(std::size_t block, Context context) {
  const auto turn = impl_->take_turn();
  if (block >= impl_->tiers.blocks().size())
    throw Error("there is no block " + std::to_string(block));
  if (context.with_gradients || context.backward) impl_->stop_decoding();
  impl_->adapt(false);
  const std::vector<ParameterId>& ids = impl_->tiers.blocks()[block];
  std::vector<ExtentId> weights;
  std::string name;
  for (const ParameterId id : ids) {
    if (impl_->tiers.is_left_out_of_blocks(id)) continue;
    Parameter& parameter = impl_->owned(id);
    impl_->note_forward_use(parameter);
    weights.push_back(parameter.weight);
    // A block is called by the part of their names that its weights share.
    if (weights.size() == 1) name = parameter.name;
    name.erase(std::ranges::mismatch(name, parameter.name).in1, name.end());
  }
  if (name.ends_with('.')) name.pop_back();
  auto leases = impl_->lease(weights, false, context, name.empty() ? "block" : name);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (impl_->tiers.is_left_out_of_blocks(ids[i]))
      leases.emplace(leases.begin() + static_cast<std::ptrdiff_t>(i));
  }
  return leases;
}

Lease Engine::fetch_weight(ParameterId id, Access access, Context context) {
  const auto turn = impl_->take_turn();
  Parameter& parameter = impl_->owned(id);
  impl_->note_forward_use(parameter);
  if (impl_->tiers.is_read_in_parts(id) && !impl_->make_room_for_whole(access)) return nullptr;
  auto leases =
      impl_->lease({&parameter.weight, 1}, access != Access::kRead, context, parameter.name);
  if (access == Access::kWrite) parameter.has_master_extra = false;
  return std::move(leases.front());
}

bool Engine::is_resident(ParameterId id) const {
  const auto turn = impl_->take_turn();
  return !impl_->tiers.store().streamed(impl_->owned(id).weight);
}

void Engine::synchronize() {
  const auto turn = impl_->take_turn();
  Store& store = impl_->tiers.store();
  if (!store.is_updating()) return store.drain();
  StallMeter meter(impl_->tiers.processors(), 0);
  store.drain();
  meter.charge(StallMeter::Reason::kUpdate, "the last step");
  impl_->note_activity();
}

void Engine::trim() {
  const auto turn = impl_->take_turn();
  impl_->tiers.release_window();
}

}  // namespace overspill
