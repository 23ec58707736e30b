#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/lease.h"

namespace overspill {

class Decoder;
class PoolCore;
struct Member;

// A model's weights, whole.
class Weights {
 public:
  Weights(PoolCore& pool, Member& member, Decoder& decoder)
      : pool_(pool), member_(member), decoder_(decoder) {}

  // Blocks until the weights are resident and up to date, and starts fetching what should follow.
  // While the model decodes, a weight that is read in parts or fetched alone gets a null lease.
  std::vector<Lease> fetch_block(std::size_t block, Context context);
  // Leases those that live on the compute tier. The others get the address 0. A caller that keeps
  // the pool from being arranged gives no stream, which spares the lease its fence.
  Holding hold_resident(const std::vector<ParameterId>& ids, std::optional<Stream> stream,
                        const std::string& name);
  // Keeps these distinct weights resident over several uses, unless they do not fit at once.
  std::optional<std::vector<Lease>> fetch_together(const std::vector<ParameterId>& ids,
                                                   Stream stream);
  // Starts fetching these blocks, soonest first, in place of what was forecast.
  void prefetch_blocks(std::span<const std::size_t> blocks);
  // Asking for all of a weight that is read in parts ends the decoding. If there is still no room
  // for it, a reader gets a null lease, and should take a snapshot.
  Lease fetch(ParameterId id, Access access, Context context);

  // Sets a weight after the work on `stream`, and blocks.
  void write(ParameterId id, Address from, Stream stream);

  // Whether the weight still has its source's values.
  [[nodiscard]] bool is_as_loaded(ParameterId id) const;
  // Whether the weight lives on the compute tier, so that a lease on it costs nothing.
  [[nodiscard]] bool is_resident(ParameterId id) const;

 private:
  PoolCore& pool_;
  Member& member_;
  Decoder& decoder_;
};

}  // namespace overspill
