#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/parameter.h"
#include "placement/decoding_placement.h"
#include "records/record_cache.h"
#include "records/stack_reader.h"
#include "records/tables.h"
#include "store/store.h"

namespace overspill {

// An engine's tables of records, and their cache while it has one. Not thread-safe.
class Records {
 public:
  // `tables` must outlive it.
  Records(Processors& processors, Allocator& allocator, DiskQueue& disk, StagingBuffers& staging,
          Mover& mover, Store& store, Caching caching, std::span<const RecordTable> tables);

  void drop_cache() { cache_.reset(); }
  // Takes what `placement` plans, or as much of it as the budgets still have. Throws BudgetError.
  void make_cache(const Placement& placement, std::size_t slot_bytes);
  // The weights are about to change.
  void forget();

  // Whether there is a cache, and the table's records are those of the weights as they are now.
  [[nodiscard]] bool serves(std::size_t index, const std::vector<Parameter>& parameters) const;
  // Starts a request, whose records come from `cache()`. Throws Error unless it `serves`.
  void begin(std::size_t index, const std::vector<Parameter>& parameters,
             std::span<const std::int32_t> uses, std::size_t tokens, Stream stream);
  // Throws Error if there is none.
  RecordCache& cache();
  // Where the parts of one of its records are.
  [[nodiscard]] std::vector<std::byte*> parts_of(const RecordCache::Ready& record) const;

  // Throws Error if there is no such table.
  [[nodiscard]] const RecordTable& table(std::size_t index) const;
  // "off", "exact" or "predicted".
  [[nodiscard]] const char* sparse_mode() const;

 private:
  Allocation allocate_up_to(Tier tier, std::size_t bytes);
  std::shared_ptr<StackReader> read_stacks(const RecordTable& table,
                                           const std::vector<Parameter>& parameters);

  Processors& processors_;
  Allocator& allocator_;
  Mover& mover_;
  Store& store_;
  std::span<const RecordTable> tables_;
  std::vector<std::shared_ptr<RecordReader>> pack_readers_;  // By table; null for stacks.
  std::shared_ptr<StackReader> stack_reader_;                // Of the present request.
  std::unique_ptr<RecordCache> cache_;
};

}  // namespace overspill
