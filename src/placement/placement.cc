#include "placement/placement.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <utility>

#include "base/bytes.h"
#include "memory/footprint.h"
#include "placement/decoding_placement.h"

namespace overspill {
namespace {

// Counting with this visits 0, a half, the quarters, the eighths and so on of a power of two.
std::size_t bits_reversed(std::size_t value, std::size_t span) {
  std::size_t reversed = 0;
  for (; span > 1; span /= 2, value /= 2) reversed = 2 * reversed + value % 2;
  return reversed;
}

// Things that take a home together.
struct Item {
  std::size_t bytes = 0;
  std::vector<Tier*> homes;

  void add(Tier tier, std::size_t size, Tier& home) {
    if (size == 0 || home != Tier::kDisk) return;
    bytes += footprint(tier, size);
    homes.push_back(&home);
  }
};

// Hands out the room on one tier.
class Filler {
 public:
  Filler(Tier tier, std::size_t room) : tier_(tier), room_(room) {}

  [[nodiscard]] std::size_t room() const { return room_; }

  void take_in_order(std::vector<Item> items) {
    for (Item& item : items) {
      if (item.bytes <= 8 * kSmallWeightBytes && item.bytes <= room_ / 64) take(item);
    }
    for (Item& item : items) take(item);
  }

  // Takes the same share of every stretch of `items`, so that the rest makes steady traffic. The
  // order of taking does not depend on the room, so a little more or less of it moves few items.
  void take_evenly(std::vector<Item> items) {
    for (Item& item : items) {
      if (item.bytes <= kSmallWeightBytes && item.bytes <= room_ / 64) take(item);
    }
    for (const std::size_t index : spread_order(items.size())) take(items[index]);
  }

 private:
  void take(Item& item) {
    if (item.bytes > room_) return;
    room_ -= item.bytes;
    for (Tier* home : item.homes) *home = tier_;
    item = {};
  }

  Tier tier_;
  std::size_t room_;
};

std::size_t bytes_on(Tier tier, const Workload::Parameter& needs,
                     const Placement::Parameter& homes) {
  const auto there = [&](std::size_t bytes, Tier home) {
    return home == tier ? footprint(tier, bytes) : 0;
  };
  std::size_t total =
      there(needs.weight_bytes, homes.weight) + there(needs.gradient_bytes, homes.gradient);
  for (std::size_t i = 0; i < homes.state.size(); ++i)
    total += there(needs.state_bytes[i], homes.state[i]);
  return total;
}

// Those of experts can be large beside a packed model. They count if `room` can hold what they
// lack.
bool trains_only_adapters(const Workload& workload, const Placement& placement, std::size_t room) {
  std::size_t all = 0;
  std::size_t trained = 0;
  std::size_t homeless = 0;
  bool trains_own_weights = false;
  for (std::size_t i = 0; i < workload.parameters.size(); ++i) {
    const auto& needs = workload.parameters[i];
    all += needs.is_state ? 0 : needs.weight_bytes;
    trained += needs.gradient_bytes;
    trains_own_weights |= needs.gradient_bytes > 0 && !needs.is_late;
    if (needs.is_late || needs.is_state)
      homeless += bytes_on(Tier::kDisk, needs, placement.parameters[i]);
  }
  return trained <= all / 8 || (!trains_own_weights && homeless <= room);
}

// Gives `room` bytes of `tier` to what is still on disk, and returns what is left.
//
// The GPU first takes whole parameters, state included, since only those can be updated there.
// Otherwise the order is by traffic saved for each byte: weights, gradients, activations, state.
// The state of external parameters goes before them all, because their step is not hidden. So does
// all that adapters need, and then activations, which spares the disk any writes.
// The frozen weights of models that wait for their turn come last.
std::size_t fill(const Workload& workload, Placement& placement, Tier tier, std::size_t room) {
  std::vector<Item> whole;
  std::vector<Item> weights;
  std::vector<Item> gradients;
  std::vector<Item> state;
  std::vector<Item> first;
  std::map<std::size_t, std::vector<Item>> waiting;  // By position.
  const bool adapters = trains_only_adapters(workload, placement, room);
  for (std::size_t i = 0; i < workload.parameters.size(); ++i) {
    const auto& needs = workload.parameters[i];
    auto& homes = placement.parameters[i];
    if (needs.is_state) {
      (adapters ? first : state).emplace_back().add(tier, needs.weight_bytes, homes.weight);
      continue;
    }
    const bool together = tier == Tier::kGpu && !needs.state_bytes.empty();
    if (together && needs.weight_bytes == 0) continue;
    if (together) whole.emplace_back();
    // An adapter is placed before its optimizer says that it is trained.
    const bool is_adapter = needs.gradient_bytes > 0 || (needs.is_late && tier == Tier::kRam);
    const bool goes_first = needs.weight_bytes == 0 || (adapters && is_adapter);
    const auto next = [&](std::vector<Item>& list) -> Item& {
      return together ? whole.back() : (goes_first ? first : list).emplace_back();
    };
    const bool waits = needs.position > 0 && needs.gradient_bytes == 0;
    next(waits ? waiting[needs.position] : weights).add(tier, needs.weight_bytes, homes.weight);
    next(gradients).add(tier, needs.gradient_bytes, homes.gradient);
    for (std::size_t chunk = 0; chunk < needs.state_bytes.size(); ++chunk) {
      next(state).add(tier, needs.state_bytes[chunk], homes.state[chunk]);
    }
  }
  std::vector<Item> activations;
  if (tier == Tier::kRam) {
    for (Tier& home : placement.activation_pieces) {
      activations.emplace_back().add(tier, workload.piece_bytes, home);
    }
  }
  Filler filler(tier, room);
  filler.take_in_order(std::move(whole));
  filler.take_evenly(std::move(first));
  if (adapters) filler.take_evenly(std::exchange(activations, {}));
  for (auto* list : {&weights, &gradients, &activations, &state}) {
    filler.take_evenly(std::move(*list));
  }
  for (auto& [position, list] : waiting) filler.take_evenly(std::move(list));
  return filler.room();
}

Placement all_on_disk(const Workload& workload) {
  Placement placement;
  for (const auto& needs : workload.parameters) {
    placement.parameters.emplace_back().state.assign(needs.state_bytes.size(), Tier::kDisk);
  }
  placement.activation_pieces.assign(workload.activation_pieces, Tier::kDisk);
  return placement;
}

// What passes through the window.
struct Traffic {
  std::size_t total_bytes = 0;
  std::size_t largest_bytes = 0;     // The most at one time.
  std::size_t typical_bytes = 0;     // Of the block that the median byte belongs to.
  std::size_t activation_bytes = 0;  // One leaving or in use, and the next.
  bool has_gradients = false;
};

Traffic traffic_of(const Workload& workload, const Placement& placement,
                   Use least_use = Use::kEveryToken) {
  const auto streamed = [&](std::size_t bytes, Tier home) {
    return home == workload.compute_tier ? 0 : padded(bytes);
  };
  Traffic traffic;
  std::vector<std::size_t> weights;
  for (std::size_t i = 0; i < workload.parameters.size(); ++i) {
    const auto& needs = workload.parameters[i];
    const std::size_t gradient = streamed(needs.gradient_bytes, placement.parameters[i].gradient);
    weights.push_back(
        needs.use > least_use ? 0 : streamed(needs.weight_bytes, placement.parameters[i].weight));
    traffic.total_bytes += weights.back() + gradient;
    traffic.largest_bytes = std::max({traffic.largest_bytes, weights.back(), gradient});
    traffic.has_gradients |= gradient > 0;
  }
  const auto in_place = std::ranges::count(placement.activation_pieces, workload.compute_tier);
  if (workload.largest_activation_bytes > 0 &&
      (in_place == 0 || std::cmp_less(in_place, workload.activation_pieces))) {
    traffic.activation_bytes =
        2 * round_up(workload.largest_activation_bytes, workload.piece_bytes);
    traffic.total_bytes += traffic.activation_bytes;
  }
  std::vector<std::size_t> blocks;
  std::vector<std::size_t> loose = weights;
  for (const auto& block : workload.blocks) {
    std::size_t& bytes = blocks.emplace_back(0);
    std::size_t alone = 0;
    for (const ParameterId id : block) {
      loose[id] = 0;
      if (workload.parameters[id].is_fetched_alone) {
        alone = std::max(alone, weights[id]);
      } else {
        bytes += weights[id];
      }
    }
    bytes += alone;
    traffic.largest_bytes = std::max(traffic.largest_bytes, bytes);
  }
  // A weight that is in no block, such as a large stack of experts, moves as one of its own.
  blocks.insert(blocks.end(), loose.begin(), loose.end());
  std::ranges::sort(blocks);
  const std::size_t all = std::accumulate(blocks.begin(), blocks.end(), std::size_t{0});
  traffic.typical_bytes = traffic.largest_bytes;
  for (std::size_t i = 0, below = 0; 2 * below < all; below += blocks[i++]) {
    traffic.typical_bytes = blocks[i];
  }
  return traffic;
}

// Room for the block in use and two more arriving, and in training for two leaving. It takes no
// more than half of `room` unless it has to.
std::size_t window_for(const Traffic& traffic, Tier tier, std::size_t room) {
  const std::size_t ample = traffic.largest_bytes +
                            (traffic.has_gradients ? 4 : 2) * traffic.typical_bytes +
                            traffic.activation_bytes;
  return footprint(
      tier, std::max(traffic.largest_bytes,
                     std::min({ample, traffic.total_bytes, largest_within(tier, room / 2)})));
}

Placement fill_compute_tier(const Workload& workload, std::size_t room) {
  const Tier tier = workload.compute_tier;
  Placement placement = all_on_disk(workload);
  fill(workload, placement, tier, room);
  if (traffic_of(workload, placement).total_bytes == 0) return placement;

  // Whatever gets a home needs no window, so the window can shrink, which frees more homes.
  placement = all_on_disk(workload);
  const std::size_t first = window_for(traffic_of(workload, placement), tier, room);
  std::size_t spare = fill(workload, placement, tier, saturating_sub(room, first));
  const std::size_t second =
      std::min(first, window_for(traffic_of(workload, placement), tier, room));
  spare = fill(workload, placement, tier, spare + first - second);
  placement.window_bytes = std::min(largest_within(tier, second + spare),
                                    footprint(tier, traffic_of(workload, placement).total_bytes));
  return placement;
}

// The same parameters, of which only those that decode, or only the others, have any size.
Workload part_of(Workload workload, bool decoding) {
  for (auto& needs : workload.parameters) {
    if (needs.decodes != decoding) needs = {};
  }
  if (decoding || workload.largest_activation_bytes == 0) workload.activation_pieces = 0;
  return workload;
}

std::size_t bytes_on(Tier tier, const Workload& workload, const Placement& placement) {
  std::size_t total =
      footprint(tier, workload.piece_bytes) * std::ranges::count(placement.activation_pieces, tier);
  for (std::size_t i = 0; i < workload.parameters.size(); ++i)
    total += bytes_on(tier, workload.parameters[i], placement.parameters[i]);
  return total;
}

// The host's update holds up the next pass, and the GPU can spare it only parameters whose weight
// and state it has. So the last of those give up the room of their gradients to further parameters.
// Such a gradient crosses the link and back, which is hidden only while the host has much more to
// do, and only if it happens once in a step.
Placement with_gradients_relayed(const Workload& workload, Placement placement, std::size_t room) {
  constexpr std::size_t kHostBytesForEachRelayed = 6;
  const auto can_relay = [](const Workload::Parameter& needs) {
    return needs.gradient_bytes > 0 && !needs.state_bytes.empty();
  };
  std::size_t quota = 0;
  for (std::size_t i = 0; i < workload.parameters.size(); ++i) {
    const auto& needs = workload.parameters[i];
    if (!can_relay(needs)) continue;
    placement.relay_buffer_bytes =
        std::max(placement.relay_buffer_bytes, padded(needs.chunk_gradient_bytes));
    if (placement.parameters[i].weight == Tier::kGpu) continue;
    quota +=
        std::reduce(needs.state_bytes.begin(), needs.state_bytes.end(), 2 * needs.weight_bytes) /
        kHostBytesForEachRelayed;
  }
  // `fill` passes over what has a home, so these are given theirs at once.
  for (std::size_t i = workload.parameters.size(); i-- > 0;) {
    const auto& needs = workload.parameters[i];
    Tier& home = placement.parameters[i].gradient;
    if (!can_relay(needs) || needs.accumulates || needs.gradient_bytes <= kSmallWeightBytes)
      continue;
    if (home == Tier::kGpu) {
      if (needs.gradient_bytes > std::min(quota, placement.window_bytes / 4)) continue;
      quota -= needs.gradient_bytes;
    }
    home = Tier::kRam;
  }
  const std::size_t used =
      bytes_on(Tier::kGpu, workload, placement) + placement.window_bytes + placement.relay_bytes();
  fill(workload, placement, Tier::kGpu, saturating_sub(room, used));
  for (auto& homes : placement.parameters) {
    if (homes.gradient == Tier::kRam) homes.gradient = Tier::kDisk;
  }
  return placement;
}

std::size_t state_on_gpu(const Workload& workload, const Placement& placement) {
  std::size_t total = 0;
  for (std::size_t i = 0; i < workload.parameters.size(); ++i) {
    const auto& chunks = workload.parameters[i].state_bytes;
    if (chunks.empty() || placement.parameters[i].state.front() != Tier::kGpu) continue;
    total += std::reduce(chunks.begin(), chunks.end());
  }
  return total;
}

Placement place_behind_gpu(const Workload& workload, std::size_t gpu_bytes, std::size_t ram_bytes) {
  Placement whole = fill_compute_tier(workload, gpu_bytes);
  Placement relayed = with_gradients_relayed(workload, whole, gpu_bytes);
  for (Placement* each : {&whole, &relayed}) fill(workload, *each, Tier::kRam, ram_bytes);
  // With anything on disk, that is what the step waits for.
  const auto spills = [&](const Placement& each) {
    return bytes_on(Tier::kDisk, workload, each) > 0;
  };
  const bool gains = state_on_gpu(workload, relayed) > state_on_gpu(workload, whole);
  return std::move(gains && !spills(relayed) ? relayed : whole);
}

// A small model beside a large one is likely to run more often, and keeping it whole costs the
// large one little. So it is placed as if it did not decode, if it fits in half of the spare room.
Workload favouring_small_models(Workload workload, std::size_t room) {
  std::vector<std::pair<std::size_t, std::size_t>> sizes;  // Bytes, and the model.
  for (const auto& needs : workload.parameters) {
    if (!needs.decodes) continue;
    if (sizes.empty() || sizes.back().second != needs.model) sizes.emplace_back(0, needs.model);
    sizes.back().first += footprint(workload.compute_tier, needs.weight_bytes);
  }
  std::ranges::sort(sizes);
  std::size_t spare = saturating_sub(room, least_compute_bytes(workload)) / 2;
  for (std::size_t i = 0; i + 1 < sizes.size() && sizes[i].first <= spare; ++i) {
    spare -= sizes[i].first;
    for (auto& needs : workload.parameters) {
      if (needs.model != sizes[i].second) continue;
      needs.decodes = needs.is_fetched_alone = false;
      needs.use = Use::kEveryToken;
    }
  }
  return workload;
}

// What waits on disk needs neither a home nor room in the window.
Workload without_paused_training(Workload workload) {
  for (auto& needs : workload.parameters) {
    if (!needs.is_paused) continue;
    needs.gradient_bytes = 0;
    needs.state_bytes.clear();
    if (needs.is_state) needs.weight_bytes = 0;
  }
  return workload;
}

}  // namespace

std::size_t Placement::relay_bytes() const {
  return footprint(Tier::kGpu, kRelayBuffers * relay_buffer_bytes);
}

void Workload::append(Workload other) {
  const std::size_t first = parameters.size();
  const std::size_t model = parameters.empty() ? 0 : parameters.back().model + 1;
  for (Parameter& needs : other.parameters) parameters.emplace_back(std::move(needs)).model = model;
  for (auto& block : other.blocks) {
    for (ParameterId& id : blocks.emplace_back(std::move(block))) id += first;
  }
  for (auto& layer : other.stacks) {
    for (ParameterId& id : stacks.emplace_back(std::move(layer))) id += first;
  }
  reserved_bytes += other.reserved_bytes;
  decodes |= other.decodes;
  record_bytes = std::max(record_bytes, other.record_bytes);
  records += other.records;
  records_in_use = std::max(records_in_use, other.records_in_use);
}

std::vector<std::size_t> spread_order(std::size_t count) {
  std::vector<std::size_t> order;
  const std::size_t span = std::bit_ceil(count);
  for (std::size_t turn = 0; turn < span; ++turn) {
    if (const std::size_t index = bits_reversed(turn, span); index < count) order.push_back(index);
  }
  return order;
}

std::size_t largest_transit_bytes(const Workload& workload, const Placement& placement,
                                  Use least_use) {
  return traffic_of(workload, placement, least_use).largest_bytes;
}

std::size_t ample_window_bytes(const Workload& workload) {
  const Traffic traffic = traffic_of(workload, all_on_disk(workload));
  return window_for(traffic, workload.compute_tier, SIZE_MAX);
}

// Embedding tables and whole blocks count, so that a model which has loaded can also be trained.
std::size_t least_compute_bytes(const Workload& workload) {
  const Tier tier = workload.compute_tier;
  Workload whole = workload;
  for (auto& needs : whole.parameters) needs.is_fetched_alone = false;
  return footprint(tier, largest_transit_bytes(whole, all_on_disk(whole), Use::kLookedUp)) +
         footprint(tier, workload.record_bytes);
}

Placement place(const Workload& workload, std::size_t gpu_bytes, std::size_t ram_bytes) {
  const Tier tier = workload.compute_tier;
  const std::size_t room = tier == Tier::kGpu ? gpu_bytes : ram_bytes;
  if (!workload.decodes) {
    return tier == Tier::kGpu ? place_behind_gpu(workload, gpu_bytes, ram_bytes)
                              : fill_compute_tier(workload, room);
  }
  const Workload all = favouring_small_models(without_paused_training(workload), room);
  const Workload first = part_of(all, false);
  Placement placement =
      fill_compute_tier(first, saturating_sub(room, least_compute_bytes(part_of(all, true))));
  if (tier == Tier::kGpu) ram_bytes = fill(first, placement, Tier::kRam, ram_bytes);
  const std::size_t left = room - bytes_on(tier, first, placement);
  placement.activation_pieces.resize(all.activation_pieces, Tier::kDisk);
  for (std::size_t i = 0; i < workload.parameters.size(); ++i)
    placement.parameters[i].state.resize(workload.parameters[i].state_bytes.size(), Tier::kDisk);
  return place_for_decoding(all, std::move(placement), left, ram_bytes);
}

}  // namespace overspill
