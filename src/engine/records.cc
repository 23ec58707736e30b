#include "engine/records.h"

#include <algorithm>
#include <map>

#include "memory/footprint.h"
#include "overspill/error.h"
#include "records/pack_reader.h"

namespace overspill {
namespace {

// Enough to keep the disk busy, and too few to hold anything until the next token.
constexpr std::size_t kWindowlessSlots = 256;

}  // namespace

Records::Records(Processors& processors, Allocator& allocator, DiskQueue& disk,
                 StagingBuffers& staging, Mover& mover, Store& store, Caching caching,
                 std::span<const RecordTable> tables)
    : processors_(processors),
      allocator_(allocator),
      mover_(mover),
      store_(store),
      tables_(tables) {
  std::map<std::string, std::shared_ptr<File>> files;
  for (const RecordTable& each : tables) {
    auto& reader = pack_readers_.emplace_back();
    if (!each.pack) continue;
    auto& file = files[each.pack->path];
    if (!file) file = File::open(each.pack->path, caching);
    reader = std::make_shared<PackReader>(processors, disk, staging, file, each.name, each.records,
                                          *each.pack);
  }
}

Allocation Records::allocate_up_to(Tier tier, std::size_t bytes) {
  const Allocator::Usage usage = allocator_.usage(tier);
  bytes =
      std::min(bytes, largest_within(tier, saturating_sub(usage.limit_bytes, usage.used_bytes)));
  return bytes > 0 ? allocator_.allocate(tier, bytes, true, "the cache of records") : Allocation();
}

void Records::make_cache(const Placement& placement, std::size_t slot_bytes) {
  if (placement.near_cache_bytes == 0) return;
  const std::size_t most_bytes =
      sparse_goes_without("window") ? kWindowlessSlots * slot_bytes : SIZE_MAX;
  Allocation near =
      allocate_up_to(processors_.compute_tier(), std::min(placement.near_cache_bytes, most_bytes));
  if (near.bytes() < slot_bytes) {
    throw BudgetError("weights that are still in use leave no room for the records of " +
                      tables_.front().name + ". Drop any views of weights that you keep.");
  }
  std::vector<std::size_t> sizes;
  for (const RecordTable& each : tables_) sizes.push_back(each.records);
  cache_ = std::make_unique<RecordCache>(processors_, sizes, slot_bytes, std::move(near),
                                         allocate_up_to(Tier::kRam, placement.far_cache_bytes));
}

void Records::forget() {
  if (cache_) cache_->clear();
}

const RecordTable& Records::table(std::size_t index) const {
  if (index >= tables_.size()) throw Error("there is no table " + std::to_string(index));
  return tables_[index];
}

const char* Records::sparse_mode() const {
  for (const RecordTable& each : tables_) {
    if (each.pack) return each.pack->predicted ? "predicted" : "exact";
  }
  return "off";
}

RecordCache& Records::cache() {
  if (!cache_) throw Error("the weights were moved while their records were being read");
  return *cache_;
}

bool Records::serves(std::size_t index, const std::vector<Parameter>& parameters) const {
  const RecordTable& found = table(index);
  const auto is_fit = [&](ParameterId id) {
    const Parameter& each = parameters[id];
    if (each.awaits_weight || each.is_torn) return false;
    return found.pack ? store_.matches_source(each.weight) : store_.streamed(each.weight);
  };
  return cache_ && std::ranges::all_of(found.weights, is_fit) &&
         std::ranges::all_of(found.assumed, is_fit);
}

std::shared_ptr<StackReader> Records::read_stacks(const RecordTable& table,
                                                  const std::vector<Parameter>& parameters) {
  std::vector<std::size_t> part_bytes;
  part_bytes.reserve(table.weights.size());
  for (const ParameterId id : table.weights)
    part_bytes.push_back(parameters[id].bytes() / table.records);
  const SlotLayout layout(part_bytes, processors_.compute_tier());
  std::vector<StackReader::Stack> stacks;
  stacks.reserve(part_bytes.size());
  for (std::size_t i = 0; i < part_bytes.size(); ++i) {
    stacks.push_back({store_.place_of_home(parameters[table.weights[i]].weight), part_bytes[i],
                      layout.offsets[i]});
  }
  const Place::Kind in_ram = layout.is_skewed ? Place::Kind::kSkewed : Place::Kind::kForeign;
  return std::make_shared<StackReader>(mover_,
                                       processors_.gpu() != nullptr ? Place::Kind::kGpu : in_ram,
                                       table.name, std::move(stacks));
}

std::vector<std::byte*> Records::parts_of(const RecordCache::Ready& record) const {
  return stack_reader_ ? stack_reader_->parts_of(record) : std::vector{record.slot};
}

void Records::begin(std::size_t index, const std::vector<Parameter>& parameters,
                    std::span<const std::int32_t> uses, std::size_t tokens, Stream stream) {
  const RecordTable& found = table(index);
  if (!serves(index, parameters) || uses.size() != found.records || tokens == 0) {
    throw Error("these records of " + found.name + " cannot be read now");
  }
  std::shared_ptr<RecordReader> reader = pack_readers_[index];
  stack_reader_ = reader ? nullptr : read_stacks(found, parameters);
  if (!reader) reader = stack_reader_;
  cache_->begin(
      {found.name, std::move(reader), index, uses, tokens, found.pack.has_value(), stream});
}

}  // namespace overspill
