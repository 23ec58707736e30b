#include "engine/model.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/pack_trial.h"
#include "engine/pool_core.h"
#include "engine/splitter.h"
#include "overspill/error.h"

namespace overspill {
namespace {

using OpenFiles = std::map<std::string, std::shared_ptr<File>>;

Source open_source(const ParameterSpec& spec, Caching caching, OpenFiles& files) {
  Source source{{}, spec.dtype};
  std::size_t elements = 0;
  for (const FileRange& range : spec.source) {
    if ((range.dtype == DType::kByte) != (spec.dtype == DType::kByte)) {
      throw Error(spec.name + " cannot be converted between bytes and floats as it is read");
    }
    std::shared_ptr<File> file;
    if (!range.path.empty()) {
      auto& opened = files[range.path];
      file = opened = opened ? opened : File::open(range.path, caching);
    }
    const std::size_t size = file ? file->size_bytes() : sizeof(range.constant);
    const std::size_t room = saturating_sub(size, range.offset_bytes);
    if (range.elements > room / size_of(range.dtype)) {
      throw FormatError(range.path + " ends before " + spec.name + " does. Download it again.");
    }
    source.ranges.push_back(
        {file, range.offset_bytes, range.elements, range.dtype, range.constant});
    elements += range.elements;
  }
  if (!spec.source.empty() && elements != spec.elements) {
    throw FormatError(spec.name + " has " + std::to_string(spec.elements) + " elements, but " +
                      spec.source.front().path + " holds " + std::to_string(elements));
  }
  return source;
}

// The permit is exclusive. If it throws, the member has its earlier parameters.
void join(Permit& permit, PoolCore& core, Member& member, std::span<const ParameterSpec> specs,
          const Blocks& blocks) {
  OpenFiles files;
  std::vector<Source> sources(specs.size());
  permit.wait([&] {
    for (std::size_t i = 0; i < specs.size(); ++i) {
      if (!specs[i].external) sources[i] = open_source(specs[i], core.tiers().caching(), files);
    }
  });
  const std::size_t first = member.parameters.size();
  Blocks blocks_before = first > 0 ? member.options.blocks : Blocks();
  member.describe(specs, blocks);
  std::vector<ExtentId> extents;
  try {
    for (std::size_t i = 0; i < specs.size(); ++i) {
      Parameter& added = member.parameters[first + i];
      if (added.external) continue;
      added.weight = core.store().add(added.name, added.bytes(), true, std::move(sources[i]));
      added.gradient = core.store().add(added.name + ".grad", added.bytes(), true);
      extents.insert(extents.end(), {added.weight, added.gradient});
    }
    core.arrange(permit);
    for (const auto& [path, file] : files) member.any_source_buffered |= !file->direct();
  } catch (...) {
    member.parameters.resize(first);
    member.options.blocks = std::move(blocks_before);
    permit.wait([&] { core.store().remove(extents); });
    throw;
  }
}

// What a model would need by itself, and the budgets that it would share with the pool's members.
std::pair<Workload, TierBytes> try_out(PoolCore& core, const std::vector<ParameterSpec>& parameters,
                                       const ModelOptions& options) {
  Member candidate;
  candidate.options = options;
  candidate.describe(parameters, options.blocks);
  const Permit permit(core.permits());
  Members all = core.members();
  all.push_back(&candidate);
  return {core.tiers().workload_of({&candidate}),
          core.tiers().budgets_for(core.tiers().workload_of(all))};
}

}  // namespace

struct Model::State {
  explicit State(Pool joined) : pool(std::move(joined)), core(*pool.core_), member(core.admit()) {}

  Pool pool;
  PoolCore& core;
  std::shared_ptr<Member> member;
  Decoder decoder{core, *member};
  Splitter splitter{core, *member, decoder};
  Weights weights{core, *member, decoder};
  Gradients gradients{core, *member};
  Optimizer optimizer{core, *member, gradients};
  Activations activations{core, *member};
  Checkpoints checkpoints{core, *member};
};

Model::Model(const Pool& pool, const std::vector<ParameterSpec>& parameters,
             const ModelOptions& options)
    : state_(std::make_unique<State>(pool)) {
  Member& member = *state_->member;
  Permit permit(state_->core.permits());
  permit.exclude_others();
  member.options = options;
  try {
    join(permit, state_->core, member, parameters, options.blocks);
  } catch (...) {
    // Other threads may arrange before the member has left.
    member.options = {};
    throw;
  }
  member.has_joined = true;
  state_->decoder.open_packs();
}

Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

void Model::check(const Pool& pool, const std::vector<ParameterSpec>& parameters,
                  const ModelOptions& options) {
  try_out(*pool.core_, parameters, options);
}

bool Model::pack_is_faster(const Pool& pool, const std::vector<ParameterSpec>& parameters,
                           const ModelOptions& options, std::span<const double> window_fractions) {
  const auto& decoding = options.decoding;
  if (!decoding || decoding->tables.empty()) return false;
  const auto& pack = decoding->tables.front().pack;
  if (!pack) return false;
  const auto [workload, budgets] = try_out(*pool.core_, parameters, options);
  return records_are_faster(pool.core_->tiers(), workload, budgets, pack->path, window_fractions);
}

void Model::add(const std::vector<ParameterSpec>& parameters, const Blocks& blocks,
                std::span<const ParameterId> looked_up) {
  Member& member = *state_->member;
  Permit permit(state_->core.permits());
  permit.exclude_others();
  std::vector<ParameterId> none;
  auto& tables = member.options.decoding ? member.options.decoding->looked_up : none;
  tables.insert(tables.end(), looked_up.begin(), looked_up.end());
  try {
    join(permit, state_->core, member, parameters, blocks);
  } catch (...) {
    tables.resize(tables.size() - looked_up.size());
    throw;
  }
}

void Model::remove(ParameterId id) {
  Member& member = *state_->member;
  Permit permit(state_->core.permits(), member.values, Booking::kChange);
  permit.interrupt_request();
  // The cores may still be reading it, for a pass that another thread has left.
  const Parameter::Arranged arranged = member.parameter(id).arranged;
  if (arranged.is_split || arranged.is_read_in_parts) permit.exclude_others();
  state_->core.tiers().remove(permit, member, std::exchange(member.parameter(id), {}).extents());
  state_->core.rearrange_soon();
}

bool Model::count_callers(std::size_t weight_bytes, std::size_t gradient_bytes) {
  PoolCore& core = state_->core;
  Member& member = *state_->member;
  Permit permit(core.permits());
  permit.exclude_others();
  if (weight_bytes > member.callers_weight_bytes) {
    const Workload workload = core.tiers().workload_of(core.members());
    const Tier tier = workload.compute_tier;
    const std::size_t budget = core.tiers().budgets_for(workload)[index_of(tier)] +
                               member.callers_weight_bytes + member.callers_gradient_bytes;
    if (!caller_may_keep(weight_bytes, budget, workload)) return false;
  }
  std::swap(member.callers_weight_bytes, weight_bytes);
  std::swap(member.callers_gradient_bytes, gradient_bytes);
  try {
    core.arrange(permit);
  } catch (...) {
    member.callers_weight_bytes = weight_bytes;
    member.callers_gradient_bytes = gradient_bytes;
    throw;
  }
  return true;
}

bool Model::begin_pass(const Pass& pass) {
  PoolCore& core = state_->core;
  Permit permit(core.permits());
  // One token's pass may resume the last one's, unless weights are to move.
  if (pass.with_gradients || !state_->member->decodes) state_->splitter.stop_if_left(permit);
  const bool concludes = core.conclude_pass(permit);
  const bool measures = core.begin_pass(*state_->member, pass);
  state_->decoder.consider(permit, pass);
  if (core.wants_to_adapt(concludes)) state_->splitter.stop_if_left(permit);
  core.adapt(permit, concludes);
  return measures;
}

Report Model::report(const Report::Rates& ceilings, std::span<const Model* const> others) const {
  const Permit permit(state_->core.permits(), Permit::kGlance);
  Members subjects{state_->member.get()};
  for (const Model* other : others) {
    Member* member = other->state_->member.get();
    if (&other->state_->core == &state_->core && std::ranges::count(subjects, member) == 0) {
      subjects.push_back(member);
    }
  }
  return state_->core.reporter().report(ceilings, subjects);
}

Pool& Model::pool() const { return state_->pool; }
Weights& Model::weights() const { return state_->weights; }
Gradients& Model::gradients() const { return state_->gradients; }
Optimizer& Model::optimizer() const { return state_->optimizer; }
Splitter& Model::splitter() const { return state_->splitter; }
Decoder& Model::decoder() const { return state_->decoder; }
Activations& Model::activations() const { return state_->activations; }
Checkpoints& Model::checkpoints() const { return state_->checkpoints; }

}  // namespace overspill
