#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "predict/cost.h"

namespace overspill::cost {

// The most that is allocated at one time.
std::size_t live_peak(std::span<const MemoryEvent> pass);

// What glibc's malloc may keep resident beyond that. An aligned block leaves a sliver beside it,
// which stops its hole from being used again for the same size until the cache of slivers is full.
std::size_t stranded_in_heap(std::span<const MemoryEvent> pass);

// The most GPU memory that PyTorch's caching allocator holds, if the pass is repeated. At `limit`
// it gives back what it can, so a result beyond that means that memory runs out.
std::size_t cached_peak(std::span<const MemoryEvent> pass, std::size_t limit = SIZE_MAX);

}  // namespace overspill::cost
