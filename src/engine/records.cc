#include "engine/records.h"

#include <algorithm>
#include <map>

#include "memory/footprint.h"
#include "overspill/error.h"
#include "records/pack_reader.h"
#include "records/stack_reader.h"

namespace overspill {

Records::Records(Machine& machine, Allocator& allocator, DiskQueue& disk, BufferPool& staging,
                 Mover& mover, Store& store, Caching caching, std::span<const RecordTable> tables)
    : machine_(machine), allocator_(allocator), mover_(mover), store_(store), tables_(tables) {
  std::map<std::string, std::shared_ptr<File>> files;
  for (const RecordTable& each : tables) {
    auto& reader = pack_readers_.emplace_back();
    if (!each.pack) continue;
    auto& file = files[each.pack->path];
    if (!file) file = File::open(each.pack->path, caching);
    reader = std::make_shared<PackReader>(machine, disk, staging, file, each.name, each.records,
                                          *each.pack);
  }
}

Block Records::allocate_up_to(Tier tier, std::size_t bytes) {
  const Allocator::Usage usage = allocator_.usage(tier);
  bytes =
      std::min(bytes, largest_within(tier, saturating_sub(usage.limit_bytes, usage.used_bytes)));
  return bytes > 0 ? allocator_.allocate(tier, bytes, true, "the cache of records") : Block();
}

void Records::make_cache(const Placement& placement, std::size_t slot_bytes) {
  if (placement.near_cache_bytes == 0) return;
  Block near = allocate_up_to(machine_.compute_tier(), placement.near_cache_bytes);
  if (near.bytes() < slot_bytes) {
    throw BudgetError("weights that are still in use leave no room for the records of " +
                      tables_.front().name + ". Drop any views of weights that you keep.");
  }
  std::vector<std::size_t> sizes;
  for (const RecordTable& each : tables_) sizes.push_back(each.records);
  cache_ = std::make_unique<RecordCache>(machine_, sizes, slot_bytes, std::move(near),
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
  return cache_ && std::ranges::all_of(found.weights, [&](ParameterId id) {
           const Parameter& each = parameters[id];
           if (each.awaits_weight || each.is_torn) return false;
           return found.pack ? store_.matches_source(each.weight) : store_.streamed(each.weight);
         });
}

void Records::begin(std::size_t index, const std::vector<Parameter>& parameters,
                    std::span<const std::int32_t> uses, std::size_t tokens, Stream stream) {
  const RecordTable& found = table(index);
  if (!serves(index, parameters) || uses.size() != found.records || tokens == 0) {
    throw Error("these records of " + found.name + " cannot be read now");
  }
  std::shared_ptr<RecordReader> reader = pack_readers_[index];
  if (!reader) {
    std::vector<StackReader::Stack> stacks;
    std::size_t offset = 0;
    for (const ParameterId id : found.weights) {
      const std::size_t part_bytes = parameters[id].bytes() / found.records;
      stacks.push_back({store_.place_of_home(parameters[id].weight), part_bytes, offset});
      offset += round_up(part_bytes, kRecordAlignment);
    }
    reader = std::make_shared<StackReader>(mover_, machine_.compute_tier(), found.name, stacks);
  }
  cache_->begin(
      {found.name, std::move(reader), index, uses, tokens, found.pack.has_value(), stream});
}

}  // namespace overspill
