#include "placement/decoding_placement.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "memory/footprint.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr std::size_t kPartAlignment = 256;
// The CPU computes slowly enough that the disk would stand idle while a whole block held the
// window.
constexpr std::size_t kLeastAloneBytes = kMiB;

class DecodingPlanner {
 public:
  DecodingPlanner(const Workload& workload, Placement others);

  void fill_compute_tier(std::size_t room);
  void fill_ram_behind_gpu(std::size_t room);
  Placement take() { return std::move(placement_); }

 private:
  using Ids = std::vector<ParameterId>;

  [[nodiscard]] std::size_t bytes(ParameterId id) const {
    return workload_.parameters[id].weight_bytes;
  }
  [[nodiscard]] bool has_use(ParameterId id, Use use) const {
    return workload_.parameters[id].decodes && workload_.parameters[id].use == use;
  }
  Tier& home(ParameterId id) { return placement_.parameters[id].weight; }
  [[nodiscard]] Ids with_use(Use use) const;
  std::size_t homeless_bytes(const Ids& ids, Tier tier);
  // Gives homes to those of `ids` that fit, and returns the room that is left.
  std::size_t settle(const Ids& ids, Tier tier, std::size_t room);
  std::size_t stream_at_most(std::size_t bytes_per_block);
  std::size_t settle_dense(std::size_t room);
  std::size_t settle_records(Tier tier, std::size_t room, std::size_t& cache_bytes);
  bool relieve_ram(std::size_t missing_bytes);
  [[nodiscard]] std::size_t beside_host_attention(std::size_t block_bytes) const;
  [[nodiscard]] std::size_t ample_window() const;

  const Workload& workload_;
  Tier tier_;
  bool splits_;
  std::size_t least_window_bytes_;
  Placement placement_;
  std::vector<Ids> groups_;  // The weights that each token uses, by block, largest first.
};

DecodingPlanner::DecodingPlanner(const Workload& workload, Placement others)
    : workload_(workload),
      tier_(workload.compute_tier),
      splits_(std::ranges::any_of(workload.parameters,
                                  [](const auto& each) { return each.can_split; })),
      least_window_bytes_(others.window_bytes),
      placement_(std::move(others)) {
  std::vector<bool> grouped(workload.parameters.size());
  const auto add_group = [&](const Ids& ids) {
    Ids group;
    for (const ParameterId id : ids) {
      if (has_use(id, Use::kEveryToken) && !grouped[id]) group.push_back(id);
      grouped[id] = true;
    }
    std::ranges::sort(group, [&](ParameterId a, ParameterId b) {
      return bytes(a) != bytes(b) ? bytes(a) > bytes(b) : a < b;
    });
    if (!group.empty()) groups_.push_back(std::move(group));
  };
  std::ranges::for_each(workload.blocks, add_group);
  for (ParameterId id = 0; id < grouped.size(); ++id) add_group({id});
}

// In an order of which any start is spread over the whole model.
DecodingPlanner::Ids DecodingPlanner::with_use(Use use) const {
  Ids ids;
  for (const std::size_t id : spread_order(workload_.parameters.size())) {
    if (has_use(id, use) && bytes(id) > 0) ids.push_back(id);
  }
  return ids;
}

std::size_t DecodingPlanner::homeless_bytes(const Ids& ids, Tier tier) {
  std::size_t total = 0;
  for (const ParameterId id : ids)
    total += home(id) == Tier::kDisk ? footprint(tier, bytes(id)) : 0;
  return total;
}

std::size_t DecodingPlanner::settle(const Ids& ids, Tier tier, std::size_t room) {
  for (const std::size_t most_bytes : {kSmallWeightBytes, SIZE_MAX}) {
    for (const ParameterId id : ids) {
      const std::size_t size = footprint(tier, bytes(id));
      if (home(id) != Tier::kDisk || size > std::min(room, most_bytes)) continue;
      home(id) = tier;
      room -= size;
    }
  }
  return room;
}

// Returns what the others take.
std::size_t DecodingPlanner::stream_at_most(std::size_t bytes_per_block) {
  std::size_t resident = 0;
  for (const Ids& group : groups_) {
    std::size_t left = bytes_per_block;
    for (const ParameterId id : group) {
      // A layer can be replayed only if all that the host cannot multiply by is on the GPU.
      const bool is_fetched = tier_ == Tier::kGpu && !workload_.parameters[id].can_split;
      const bool is_trifle =
          bytes(id) <=
          std::min(is_fetched ? kLeastSplitBytes : kSmallWeightBytes, bytes_per_block / 64);
      const bool streams = !is_trifle && padded(bytes(id)) <= left;
      home(id) = streams ? Tier::kDisk : tier_;
      left -= streams ? padded(bytes(id)) : 0;
      resident += streams ? 0 : footprint(tier_, bytes(id));
    }
  }
  return resident;
}

// A whole block can arrive while the host attends. A feed-forward part needs three matrices at once
// to take a long prompt in pieces.
std::size_t DecodingPlanner::beside_host_attention(std::size_t block_bytes) const {
  std::size_t largest = 0;
  for (const Ids& group : groups_) {
    for (const ParameterId id : group) {
      if (placement_.parameters[id].weight != tier_) largest = std::max(largest, padded(bytes(id)));
    }
  }
  return std::max(block_bytes, saturating_sub(3 * largest, block_bytes));
}

// Room for what is in use, and for what arrives meanwhile. A GPU finishes with a token at once. If
// tokens are split, though, only prompts use the window, and a block of one takes about as long as
// the link does.
std::size_t DecodingPlanner::ample_window() const {
  const std::size_t each_token = largest_transit_bytes(workload_, placement_, Use::kEveryToken);
  const std::size_t prompt = largest_transit_bytes(workload_, placement_, Use::kPromptOnly);
  const std::size_t for_gpu = workload_.attends_on_host ? beside_host_attention(each_token)
                              : splits_                 ? each_token
                                                        : each_token / 2;
  const std::size_t arriving = tier_ == Tier::kGpu             ? for_gpu
                               : each_token < kLeastAloneBytes ? each_token
                                                               : 2 * each_token;
  const std::size_t bytes = std::max(each_token + arriving, prompt);
  // Skewed slots are a little larger.
  return std::max(least_window_bytes_,
                  footprint(tier_, tier_ == Tier::kGpu ? bytes : bytes + bytes / 32));
}

// Every block streams about the same, and as little as it can, so that the window is small and the
// traffic is steady. Returns the room that is left.
std::size_t DecodingPlanner::settle_dense(std::size_t room) {
  for (std::size_t most = 0; most <= room; most += std::max(kPageBytes, most / 32)) {
    const std::size_t resident = stream_at_most(most);
    placement_.window_bytes = ample_window();
    if (resident + placement_.window_bytes <= room) {
      return settle(with_use(Use::kEveryToken), tier_, room - resident - placement_.window_bytes);
    }
  }
  for (const ParameterId id : with_use(Use::kEveryToken)) home(id) = Tier::kDisk;
  placement_.window_bytes = std::min(ample_window(), largest_within(tier_, room));
  return settle(with_use(Use::kEveryToken), tier_, room - placement_.window_bytes);
}

// Stacks get homes only if all of them fit. Otherwise a cache makes better use of the room.
std::size_t DecodingPlanner::settle_records(Tier tier, std::size_t room, std::size_t& cache_bytes) {
  const Ids stacks = with_use(Use::kStacked);
  if (!stacks.empty() && homeless_bytes(stacks, tier) <= room) return settle(stacks, tier, room);
  const std::size_t wanted = workload_.record_bytes * workload_.records;
  cache_bytes = std::min(footprint(tier, wanted), largest_within(tier, room));
  return room - cache_bytes;
}

// The GPU's cache repeats what RAM holds. Where RAM is only a little short of all the experts, it
// gives up to half of its room to whole layers, so that nothing is read from disk. Returns false,
// with nothing changed, if that is not enough.
bool DecodingPlanner::relieve_ram(std::size_t missing_bytes) {
  Ids moved;
  for (const std::size_t layer : spread_order(workload_.stacks.size())) {
    const Ids& stacks = workload_.stacks[layer];
    const auto is_stacked = [this](ParameterId id) { return has_use(id, Use::kStacked); };
    if (homeless_bytes(moved, Tier::kRam) >= missing_bytes) break;
    if (std::ranges::all_of(stacks, is_stacked))
      std::ranges::copy(stacks, std::back_inserter(moved));
  }
  const std::size_t taken = homeless_bytes(moved, Tier::kGpu);
  const std::size_t in_use =
      footprint(Tier::kGpu, workload_.record_bytes * workload_.records_in_use);
  std::size_t& cache = placement_.near_cache_bytes;
  if (homeless_bytes(moved, Tier::kRam) < missing_bytes ||
      taken + std::max(taken, in_use) > cache) {
    return false;
  }
  settle(moved, Tier::kGpu, taken);
  cache = largest_within(Tier::kGpu, cache - taken);
  return true;
}

void DecodingPlanner::fill_compute_tier(std::size_t room) {
  const std::size_t least_cache = footprint(tier_, workload_.record_bytes);
  const std::size_t spare = saturating_sub(room, least_compute_bytes(workload_));
  const std::size_t cache =
      least_cache + std::min(largest_within(tier_, spare / 4),
                             footprint(tier_, workload_.record_bytes * workload_.records_in_use));
  room = settle_dense(saturating_sub(room, cache)) + cache;
  room = settle_records(tier_, room, placement_.near_cache_bytes);
  // With these in place, the window may have no more use.
  const Ids prompt_only = with_use(Use::kPromptOnly);
  const std::size_t own_window = saturating_sub(placement_.window_bytes, least_window_bytes_);
  if (homeless_bytes(with_use(Use::kEveryToken), tier_) == 0 &&
      homeless_bytes(prompt_only, tier_) <= room + own_window) {
    room += own_window;
    placement_.window_bytes -= own_window;
  }
  room = settle(with_use(Use::kLookedUp), tier_, settle(prompt_only, tier_, room));
  if (placement_.window_bytes > 0) {
    placement_.window_bytes =
        largest_within(tier_, placement_.window_bytes + std::min(room, placement_.window_bytes));
  }
}

void DecodingPlanner::fill_ram_behind_gpu(std::size_t room) {
  room = settle(with_use(Use::kEveryToken), Tier::kRam, room);
  const std::size_t near = placement_.near_cache_bytes;
  if (near > 0 && near < workload_.record_bytes * workload_.records) {
    const std::size_t stacks = homeless_bytes(with_use(Use::kStacked), Tier::kRam);
    const std::size_t embeddings = homeless_bytes(with_use(Use::kLookedUp), Tier::kRam);
    if (stacks > room && !relieve_ram(stacks + embeddings - room)) relieve_ram(stacks - room);
    room = settle_records(Tier::kRam, room, placement_.far_cache_bytes);
  }
  settle(with_use(Use::kLookedUp), Tier::kRam,
         settle(with_use(Use::kPromptOnly), Tier::kRam, room));
}

}  // namespace

SlotLayout::SlotLayout(std::span<const std::size_t> part_bytes, Tier compute_tier)
    : is_skewed(compute_tier == Tier::kRam && std::ranges::all_of(part_bytes, [](auto size) {
                  return size >= kLeastSkewedBytes;
                })) {
  for (const std::size_t size : part_bytes) {
    offsets.push_back(bytes);
    bytes += is_skewed ? padded(size) + kPageBytes : round_up(size, kPartAlignment);
  }
}

void describe_decoding(const Decoding& decoding, Workload& workload) {
  const auto check = [&](ParameterId id) {
    if (id >= workload.parameters.size())
      throw Error("there is no parameter " + std::to_string(id));
  };
  const auto mark = [&](ParameterId id, Use use) {
    check(id);
    if (workload.parameters[id].decodes) workload.parameters[id].use = use;
    return workload.parameters[id].weight_bytes;
  };
  workload.decodes = true;
  for (auto& needs : workload.parameters) {
    needs.decodes = needs.is_paused || (needs.gradient_bytes == 0 && needs.state_bytes.empty());
    needs.is_fetched_alone = needs.decodes && workload.compute_tier == Tier::kRam &&
                             needs.weight_bytes >= kLeastAloneBytes;
  }
  for (const ParameterId id : decoding.prompt_only) {
    mark(id, Use::kPromptOnly);
    // The window has no room to spare for these, and the rest of a block could split what is free.
    workload.parameters[id].is_fetched_alone = false;
  }
  for (const ParameterId id : decoding.looked_up) mark(id, Use::kLookedUp);
  for (const ParameterId id : decoding.multiplied) {
    check(id);
    auto& needs = workload.parameters[id];
    needs.can_split = decoding.can_split && needs.decodes && needs.use == Use::kEveryToken;
  }
  for (const RecordTable& table : decoding.tables) {
    for (const ParameterId id : table.assumed) check(id);
    if (const auto router = table.router) check(*router);
    std::vector<std::size_t> parts;
    for (const ParameterId id : table.weights) {
      const std::size_t whole = mark(id, table.pack ? Use::kPacked : Use::kStacked);
      if (table.records == 0 || whole % table.records != 0) {
        throw Error(table.name + " cannot be divided into that many records");
      }
      parts.push_back(whole / table.records);
    }
    if (const auto& pack = table.pack) {
      parts = {pack->wanted_bytes()};
    }
    std::size_t bytes = SlotLayout(parts, workload.compute_tier).bytes;
    if (bytes >= kLeastSkewedBytes) bytes = padded(bytes);
    workload.record_bytes = std::max(workload.record_bytes, bytes);
    workload.records += table.records;
    if (!table.pack) workload.stacks.push_back(table.weights);
    workload.records_in_use = std::max(workload.records_in_use, table.records_per_token);
  }
}

Placement place_for_decoding(const Workload& workload, Placement others, std::size_t compute_bytes,
                             std::size_t ram_bytes) {
  DecodingPlanner planner(workload, std::move(others));
  planner.fill_compute_tier(compute_bytes);
  if (workload.compute_tier == Tier::kGpu) planner.fill_ram_behind_gpu(ram_bytes);
  return planner.take();
}

bool skews_slots(const Workload& workload, const Placement& placement) {
  const auto allows = [](const auto& needs) { return needs.decodes || needs.weight_bytes == 0; };
  if (!workload.decodes || workload.compute_tier != Tier::kRam ||
      !std::ranges::all_of(workload.parameters, allows)) {
    return false;
  }
  const std::size_t transit = largest_transit_bytes(workload, placement, Use::kPromptOnly);
  return placement.window_bytes >= transit + transit / (kLeastSkewedBytes / kPageBytes);
}

}  // namespace overspill
