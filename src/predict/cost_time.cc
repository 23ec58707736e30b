#include "predict/cost_time.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <span>
#include <utility>
#include <valarray>

#include "optim/state_layout.h"
#include "overspill/error.h"
#include "placement/arrangement.h"
#include "predict/cost_resource.h"

namespace overspill::cost {
namespace {

using Call = Stage::Call;

// As in a report, compute is the bottleneck if it waits less than this fraction of the time.
constexpr double kNotableWait = 0.1;
// What the probe's update reads and writes for a parameter.
constexpr double kProbedUpdateBytes = 26;
constexpr double kProbedInt8UpdateBytes = 14 + 4.0 / element::kMomentGroup;
// Each tile is wrapped as a tensor, multiplied, and has its result put in place.
constexpr double kOperatorsPerTile = 3;
// The front end's own work in training, in the time of so many operators: to lease a weight or take
// a gradient, and to clip, update and clear one parameter while the GPU is idle.
constexpr double kOperatorsPerLease = 4;
constexpr double kOperatorsPerUpdate = 8;
// Later micro-batches repeat the last of these.
constexpr std::size_t kMicroBatchesPlayed = 3;

double rate_at(const Curve& curve, double size) {
  const auto above = curve.lower_bound(size);
  if (above == curve.begin()) return above->second;
  const auto below = std::prev(above);
  if (above == curve.end()) return below->second;
  const double along = std::log(size / below->first) / std::log(above->first / below->first);
  return below->second * std::pow(above->second / below->second, along);
}

double seconds_for(double amount, double rate) { return amount > 0 ? amount / rate : 0; }

// Experts pass through staging unless each of their matrices is large enough to be read straight.
std::vector<bool> large_enough_to_read_straight(const Job& job, const Workload& workload) {
  std::vector<bool> large;
  large.reserve(workload.parameters.size());
  for (const auto& needs : workload.parameters)
    large.push_back(needs.weight_bytes >= kLeastSkewedBytes);
  if (!job.options.decoding) return large;
  for (const RecordTable& table : job.options.decoding->tables) {
    const bool all = std::ranges::all_of(table.weights, [&](ParameterId id) {
      return workload.parameters[id].weight_bytes >= table.records * kLeastSkewedBytes;
    });
    for (const ParameterId id : table.weights) large[id] = all;
  }
  return large;
}

// The fraction of requests that a cache of recent records misses. It holds `cached` of them all,
// and each pass needs `needed` of them, at random.
double missed_fraction(double cached, double needed) {
  // It holds the last so many passes, of which on average half of one ends before a layer's turn.
  const double passes = std::log1p(-cached) / std::log1p(-needed);
  return cached >= 1 ? 0 : passes > 0.5 ? std::pow(1 - needed, passes - 0.5) : 1;
}

// Whether the model makes split passes, and its GPU lacks any of the weights that those multiply.
bool can_split(const Job& job, const Placement& placement) {
  const auto& decoding = job.options.decoding;
  const auto spills = [&](const std::vector<ParameterId>& ids) {
    return std::ranges::any_of(
        ids, [&](ParameterId id) { return placement.parameters[id].weight != Tier::kGpu; });
  };
  return decoding && decoding->can_split &&
         (spills(decoding->multiplied) ||
          std::ranges::any_of(decoding->tables, spills, &RecordTable::weights));
}

// A weight, a gradient or an activation.
struct PlayedExtent {
  double bytes = 0;
  double disk_bytes = 0;
  bool streamed = false;
  bool is_staged = false;  // It is read from the user's files, and then copied.
  bool in_parts = false;   // Only the rows or the experts that tokens need are read.
  bool is_split = false;   // The cores and the link multiply by it in RAM.
  std::size_t last_split_pass = 0;
  double needed_fraction = 0;
  double home_ready = 0;  // When its home has its latest values.
  double slot_ready = 0;
  double slot_free = 0;
  std::optional<std::list<PlayedExtent*>::iterator> slot{};
};

class Player {
 public:
  Player(const Job& job, const Trace& trace, const Workload& workload, const Placement& placement,
         const Rates& rates, double scale)
      : job_(job),
        trace_(trace),
        workload_(workload),
        placement_(placement),
        rates_(rates),
        scale_(scale),
        has_gpu_(workload.compute_tier == Tier::kGpu),
        splits_(has_gpu_ && trace.tokens * scale <= kMostSplitTokens && workload.decodes &&
                can_split(job, placement)),
        block_of_(job.parameters.size()),
        awaits_update_(job.parameters.size()) {
    const std::vector<bool> is_large = large_enough_to_read_straight(job, workload);
    for (std::size_t i = 0; i < workload.parameters.size(); ++i) {
      const auto& needs = workload.parameters[i];
      weights_.push_back(item(needs.weight_bytes, placement.parameters[i].weight));
      const ParameterSpec& spec = job.parameters[i];
      const std::optional<DType> stored =
          spec.dtype == DType::kByte ? spec.dtype : job.stored_dtype;
      const bool is_read_straight =
          workload.decodes && !has_gpu_ && is_large[i] && stored == spec.dtype;
      if (needs.can_stay_in_source && stored && weights_.back().disk_bytes > 0 &&
          !is_read_straight) {
        weights_.back().is_staged = true;
        // A file's tensors are rarely aligned, so each takes one more page.
        weights_.back().disk_bytes =
            static_cast<double>(spec.elements * size_of(*stored) + kPageBytes);
      }
      weights_.back().in_parts = needs.use >= Use::kLookedUp && weights_.back().streamed;
      weights_.back().is_split =
          splits_ && needs.can_split && placement.parameters[i].weight == Tier::kRam;
      gradients_.push_back(item(needs.gradient_bytes, placement.parameters[i].gradient));
    }
    if (splits_) share_in_ram_ = share_in_ram();
    for (const auto& block : workload.blocks) {
      for (const ParameterId id : block) {
        if (!workload.parameters[id].is_fetched_alone) block_of_[id] = &block;
      }
    }
    if (workload.decodes && job.options.decoding) route_uniformly(job.options.decoding->tables);
    if (workload.activation_pieces == 0) return;
    const auto on_disk =
        static_cast<double>(std::ranges::count(placement.activation_pieces, Tier::kDisk));
    for (const std::size_t bytes : trace.activation_bytes) {
      PlayedExtent& added = activations_.emplace_back();
      added.bytes = static_cast<double>(bytes) * scale;
      added.disk_bytes = added.bytes * on_disk / static_cast<double>(workload.activation_pieces);
      added.streamed = has_gpu_ || on_disk > 0;
    }
  }

  Timing time() {
    // The first step has no update to wait for, and the second may find the window as it is left.
    play_step();
    play_step();
    const Totals step = play_step();
    const double link = std::max({seconds_for(step[kToGpu], rates_.to_gpu),
                                  seconds_for(step[kFromGpu], rates_.from_gpu),
                                  seconds_for(step[kToGpu] + step[kFromGpu], rates_.both_ways)});
    const double reading = seconds_for(step[kRead], rates_.disk_read);
    const double writing = seconds_for(step[kWritten], rates_.disk_write);
    const char* bottleneck = link > step[kUpdate] ? "link" : "host_update";
    const double products = step[kProductSeconds];
    if (products > 0) bottleneck = "host_products";
    if (reading + writing > std::max({link, step[kUpdate], products})) {
      bottleneck = reading >= writing ? "disk_read" : "disk_write";
    }
    return {step[kClock],
            {{"compute", step[kCompute]},
             {"host_update", step[kUpdate]},
             {"host_products", products},
             {"link", link},
             {"disk_read", reading},
             {"disk_write", writing}},
            {{"disk_read", step[kRead]},
             {"disk_written", step[kWritten]},
             {"host_products", step[kProductBytes]},
             {"to_device", step[kToGpu]},
             {"from_device", step[kFromGpu]}},
            step[kCompute] >= (1 - kNotableWait) * step[kClock] ? "compute" : bottleneck};
  }

 private:
  // kClock is when the work so far ends, and kCompute when it would if it never waited.
  enum Total : std::uint8_t {
    kClock,
    kCompute,
    kUpdate,
    kRead,
    kWritten,
    kToGpu,
    kFromGpu,
    kProductSeconds,
    kProductBytes,
    kAll
  };
  using Totals = std::valarray<double>;

  [[nodiscard]] PlayedExtent item(std::size_t bytes, Tier home) const {
    const auto size = static_cast<double>(bytes);
    return {size, home == Tier::kDisk ? size : 0, bytes > 0 && home != workload_.compute_tier};
  }

  [[nodiscard]] double lease_operators() const {
    return job_.trainable.empty() ? 0 : kOperatorsPerLease;
  }

  void route_uniformly(const std::vector<RecordTable>& tables) {
    for (const RecordTable& table : tables) {
      const auto is_streamed = [this](ParameterId id) { return weights_[id].streamed; };
      if (std::ranges::any_of(table.weights, is_streamed)) streamed_records_ += table.records;
      const double chosen =
          static_cast<double>(table.records_per_token) / static_cast<double>(table.records);
      for (const ParameterId id : table.weights) {
        weights_[id].needed_fraction =
            1 - std::pow(1 - std::min(chosen, 1.0), trace_.tokens * scale_);
      }
    }
  }

  // Returns when they have come. Nothing can be fetched ahead of the router.
  double read_experts(const PlayedExtent& stack) {
    if (stack.needed_fraction == 0) return 0;
    const auto missing = [&](std::size_t cache_bytes) {
      const std::size_t slots = cache_bytes / workload_.record_bytes;
      const double cached = static_cast<double>(slots) / static_cast<double>(streamed_records_);
      return stack.needed_fraction * missed_fraction(cached, stack.needed_fraction);
    };
    const double start = totals_[kClock];
    const double far = stack.bytes * missing(placement_.near_cache_bytes);
    const double on_disk =
        stack.disk_bytes * missing(placement_.near_cache_bytes + placement_.far_cache_bytes);
    if (splits_) {
      // Those in RAM are multiplied while the others are read, and only the cores take the others.
      const double read = use_disk(start, on_disk, false);
      return std::max(read,
                      split_product(split_product(start, far - on_disk, true), on_disk, false));
    }
    // What they displace moves to the cache in RAM.
    if (placement_.far_cache_bytes > 0) cross_link(start, far, false);
    if (!has_gpu_ && stack.is_staged) cores_.take(start, on_disk / rates_.ram_copy);
    return std::max(use_disk(start, on_disk, false), cross_link(start, far, true));
  }

  // Of the matrices that are split. The others lie in the window.
  [[nodiscard]] double share_in_ram() const {
    double bytes = 0;
    for (const PlayedExtent& weight : weights_) {
      if (weight.streamed && !weight.is_split && !weight.in_parts) return 1;
      bytes += weight.is_split ? weight.bytes : 0;
    }
    return std::max(0.0, 1 - static_cast<double>(placement_.window_bytes) / bytes);
  }

  // Returns when it ends. RAM itself can give at least the traffic of a copy, which is twice its
  // size.
  double split_product(double start, double bytes, bool uses_link) {
    const double cores = rates_.ram_read > 0 ? rates_.ram_read : rates_.ram_copy;
    const double link = uses_link ? rates_.to_gpu : 0;
    const double seconds =
        seconds_for(bytes, std::min(cores + link, std::max(cores, 2 * rates_.ram_copy)));
    totals_[kProductSeconds] += seconds;
    totals_[kProductBytes] += bytes * cores / (cores + link);
    totals_[kToGpu] += bytes * link / (cores + link);
    return start + seconds;
  }

  Totals play_step() {
    const Totals before = totals_;
    Totals unplayed(kAll);
    const std::size_t played = std::min(job_.micro_batches, kMicroBatchesPlayed);
    for (std::size_t i = 0; i < played; ++i) {
      const Totals start = totals_;
      ++pass_;
      for (const Stage& stage : trace_.stages) play(stage, i > 0);
      while (next_update_ < updates_.size()) update_next();
      unplayed = (totals_ - start) * static_cast<double>(job_.micro_batches - played);
    }
    // The gradient's norm, or the next token, is waited for.
    const double closing = static_cast<double>(job_.trainable.size()) * kOperatorsPerUpdate *
                           rates_.seconds_per_operator;
    totals_[kCompute] += closing;
    host_clock_ = totals_[kClock] += closing;
    unhindered_host_clock_ = totals_[kCompute];
    begin_update();
    return totals_ - before + unplayed;
  }

  void play(const Stage& stage, bool accumulates) {
    double seconds = 0;
    for (const Work& work : stage.work) {
      const auto curve = rates_.work.find(work.kind);
      if (curve == rates_.work.end() || curve->second.empty()) {
        throw Error("the machine's description has no rate for " + work.kind);
      }
      seconds += work.amount * (work.grows ? scale_ : 1) /
                 rate_at(curve->second, std::min(work.size * scale_, work.most_size));
    }
    const double copy_rate = has_gpu_ ? rates_.gpu_copy : rates_.ram_copy;
    if (stage.call == Call::kWait) {
      host_clock_ = totals_[kClock];
      unhindered_host_clock_ = totals_[kCompute];
    } else if (stage.call == Call::kGradient) {
      for (const ParameterId id : job_.tensors[stage.subject]) {
        // A copy reads once and writes once, and a sum reads twice.
        PlayedExtent& gradient = gradients_[id];
        change(gradient, accumulates, gradient.bytes * (accumulates ? 1.5 : 1) / copy_rate);
      }
    } else if (stage.call == Call::kRows && workload_.decodes) {
      // A few rows take no time worth counting.
    } else if (stage.call != Call::kNone && stage.call < Call::kGradient) {
      const auto& tiles = job_.tensors[stage.subject];
      const auto fraction = static_cast<double>(tiles.size());
      for (const ParameterId& id : tiles) {
        const bool with_block = stage.call != Call::kWeight && block_of_[id] != nullptr;
        use(with_block ? std::span(*block_of_[id]) : std::span(&id, 1),
            weights_[id].in_parts ? read_experts(weights_[id]) : 0, seconds / fraction,
            stage.operators / fraction + lease_operators() +
                (tiles.size() > 1 ? kOperatorsPerTile : 0));
      }
      return;
    } else if (stage.call != Call::kNone && !activations_.empty()) {
      PlayedExtent& activation = activations_[stage.subject];
      if (stage.call == Call::kOffload) {
        change(activation, false, activation.bytes / copy_rate);
      } else {
        activation.slot_free = compute(acquire(activation, true), activation.bytes / copy_rate, 0);
      }
    }
    compute(0, seconds, stage.operators);
  }

  void use(std::span<const ParameterId> ids, double ready, double seconds, double operators) {
    for (const ParameterId id : ids) {
      // Updates are booked as time passes, so that they share the disk with what is fetched.
      while (next_update_ < updates_.size() &&
             (awaits_update_[id] || updated_until_ < totals_[kClock])) {
        update_next();
      }
      PlayedExtent& weight = weights_[id];
      if (!weight.is_split) {
        if (!weight.in_parts) ready = std::max(ready, acquire(weight, true));
      } else if (std::exchange(weight.last_split_pass, pass_) != pass_) {
        ready = split_product(std::max(ready, totals_[kClock]), weight.bytes * share_in_ram_, true);
      }
    }
    const double end = compute(ready, seconds, operators);
    for (const ParameterId id : ids) weights_[id].slot_free = end;
  }

  // Writes to it in the window, and sends it home.
  void change(PlayedExtent& changed, bool reads, double seconds) {
    const double ready = std::max(acquire(changed, reads), changed.home_ready);
    double end = compute(ready, seconds, lease_operators());
    if (changed.streamed) {
      end =
          std::max(cross_link(end, changed.bytes, false), use_disk(end, changed.disk_bytes, true));
    }
    changed.home_ready = changed.slot_free = end;
  }

  // Returns when it ends. A GPU's host runs ahead of it, and a CPU is its own host.
  double compute(double ready, double seconds, double operators) {
    // The layers of a split pass are replayed, so the host launches no operators.
    const double overhead = splits_ ? 0 : operators * rates_.seconds_per_operator;
    if (!has_gpu_) {
      totals_[kCompute] += seconds + overhead;
      return totals_[kClock] = cores_.take(std::max(ready, totals_[kClock]), seconds + overhead);
    }
    host_clock_ = std::max(host_clock_, ready);
    const double end = gpu_.take(std::max(host_clock_, totals_[kClock]), seconds);
    host_clock_ += overhead;
    unhindered_host_clock_ += overhead;
    totals_[kCompute] = std::max(totals_[kCompute] + seconds, unhindered_host_clock_);
    return totals_[kClock] = std::max(end, host_clock_);
  }

  // Returns when it is resident. It is fetched as soon as the window has room, in the order of use.
  double acquire(PlayedExtent& wanted, bool loads) {
    if (!wanted.streamed) return wanted.home_ready;
    if (wanted.slot) {
      window_.splice(window_.end(), window_, *wanted.slot);
      return wanted.slot_ready;
    }
    const auto capacity = static_cast<double>(placement_.window_bytes);
    while (!window_.empty() && window_bytes_ + wanted.bytes > capacity) evict();
    wanted.slot = window_.insert(window_.end(), &wanted);
    window_bytes_ += wanted.bytes;
    const double start = fetching_from_ = std::max(fetching_from_, wanted.home_ready);
    if (!loads) return wanted.slot_ready = start;
    const double read = use_disk(start, wanted.disk_bytes, false);
    if (!has_gpu_ && wanted.is_staged) cores_.take(start, wanted.bytes / rates_.ram_copy);
    return wanted.slot_ready = std::max(read, cross_link(start, wanted.bytes, true));
  }

  void evict() {
    PlayedExtent& oldest = *window_.front();
    fetching_from_ = std::max(fetching_from_, oldest.slot_free);
    window_bytes_ -= oldest.bytes;
    oldest.slot.reset();
    window_.pop_front();
  }

  double use_disk(double start, double bytes, bool write) {
    totals_[write ? kWritten : kRead] += bytes;
    cores_.take(start, bytes * rates_.host_seconds_per_disk_byte);
    return disk_.take(start, seconds_for(bytes, write ? rates_.disk_write : rates_.disk_read));
  }

  double cross_link(double start, double bytes, bool inward) {
    if (!has_gpu_) return start;
    totals_[inward ? kToGpu : kFromGpu] += bytes;
    cores_.take(start, bytes * rates_.host_seconds_per_link_byte);
    const double end = inward ? inward_.take(start, bytes / rates_.to_gpu)
                              : outward_.take(start, bytes / rates_.from_gpu);
    return std::max(end, link_.take(start, bytes / rates_.both_ways));
  }

  void begin_update() {
    if (job_.trainable.empty()) return;
    step_began_ = updated_until_ = totals_[kClock];
    updates_.clear();
    next_update_ = 0;
    for (const ParameterId id : job_.trainable) {
      if (job_.parameters[id].external) {
        update_external(id);
      } else {
        updates_.push_back(id);
        awaits_update_[id] = true;
      }
    }
    host_clock_ = totals_[kClock] = updated_until_;
    fetching_from_ = std::max(fetching_from_, step_began_);
    while (!window_.empty()) evict();
  }

  double update_on_host(double start, double traffic_bytes) {
    const double seconds =
        job_.moments_dtype == DType::kByte && rates_.adamw_int8_parameters > 0
            ? traffic_bytes / kProbedInt8UpdateBytes / rates_.adamw_int8_parameters
            : traffic_bytes / kProbedUpdateBytes / rates_.adamw_parameters;
    totals_[kUpdate] += seconds;
    return cores_.take(start, seconds);
  }

  // The caller keeps its weight and gradient, and waits.
  void update_external(ParameterId id) {
    const ParameterSpec& spec = job_.parameters[id];
    const auto bytes = static_cast<double>(spec.elements * size_of(spec.dtype));
    const double arrived = cross_link(step_began_, 2 * bytes, false);
    updated_until_ =
        cross_link(update_on_host(arrived, 3 * bytes + 2 * moments_bytes(id)), bytes, true);
  }

  [[nodiscard]] double moments_bytes(ParameterId id) const {
    return static_cast<double>(2 *
                               moment_bytes_for(job_.parameters[id].elements, job_.moments_dtype));
  }

  void update_next() { update(updates_[next_update_++]); }

  void update(ParameterId id) {
    awaits_update_[id] = false;
    PlayedExtent& weight = weights_[id];
    const PlayedExtent& gradient = gradients_[id];
    const auto& chunks = workload_.parameters[id].state_bytes;
    const auto& homes = placement_.parameters[id].state;
    TierBytes state{};
    for (std::size_t i = 0; i < chunks.size(); ++i) state[index_of(homes[i])] += chunks[i];
    const double traffic =
        3 * weight.bytes + 2 * static_cast<double>(state[0] + state[1] + state[2]);
    const double start = std::max(step_began_, gradient.home_ready);
    if (homes.front() == Tier::kGpu) {
      const double seconds = traffic / 2 / rates_.gpu_copy;
      totals_[kCompute] += seconds;
      weight.home_ready =
          gpu_.take(gradient.streamed ? cross_link(start, gradient.bytes, true) : start, seconds);
      return;
    }
    // Its chunks are read, updated and written in a pipeline, so each part starts with the last.
    const double written = static_cast<double>(state[index_of(Tier::kDisk)]) + weight.disk_bytes;
    const double read = written + gradient.disk_bytes;
    const double read_end = use_disk(start, read, false);
    const double read_start = read_end - seconds_for(read, rates_.disk_read);
    const double computed = std::max(update_on_host(read_start, traffic), read_end);
    const double write_start =
        std::max(read_start, computed - seconds_for(written, rates_.disk_write));
    weight.home_ready = std::max(computed, use_disk(write_start, written, true));
    updated_until_ = std::max(updated_until_, weight.home_ready);
  }

  const Job& job_;
  const Trace& trace_;
  const Workload& workload_;
  const Placement& placement_;
  const Rates& rates_;
  double scale_;
  bool has_gpu_;
  bool splits_;
  double share_in_ram_ = 1;
  std::size_t streamed_records_ = 0;
  std::vector<const std::vector<ParameterId>*> block_of_;
  std::vector<PlayedExtent> weights_;
  std::vector<PlayedExtent> gradients_;
  std::vector<PlayedExtent> activations_;

  Resource gpu_, cores_, disk_, inward_, outward_, link_;
  Totals totals_ = Totals(kAll);
  std::size_t pass_ = 0;
  double host_clock_ = 0;
  double unhindered_host_clock_ = 0;

  std::list<PlayedExtent*> window_;  // Least recently used first.
  double window_bytes_ = 0;
  double fetching_from_ = 0;

  std::vector<ParameterId> updates_;
  std::vector<bool> awaits_update_;
  std::size_t next_update_ = 0;
  double step_began_ = 0;
  double updated_until_ = 0;
};

}  // namespace

Timing time_step(const Job& job, const Trace& trace, const Workload& workload,
                 const Placement& placement, const Rates& rates, double scale) {
  return Player(job, trace, workload, placement, rates, scale).time();
}

}  // namespace overspill::cost
