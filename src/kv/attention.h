#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kv/sequences.h"

namespace overspill {

// One layer's causal attention.
struct CachedAttention {
  std::size_t layer = 0;
  DType dtype = DType::kFloat32;
  AttentionShape shape;
  float scale = 1;
  std::size_t window = 0;    // How many tokens a query sees, with its own. 0 for all.
  std::vector<float> sinks;  // None, or for each head a score that has no value.
};

// The host's cores attend to pages where they are, so only queries and results cross the link.
// Those have a row for each token of `spans`, whose own keys and values must have been written.
// The result does not depend on where the pages live, or on the number of threads.
void attend_to_pages(KvSequences& sequences, const CachedAttention& attention,
                     std::span<const TokenSpan> spans, const std::byte* queries,
                     std::byte* results);

}  // namespace overspill
