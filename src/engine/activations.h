#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "base/types.h"

namespace overspill {

class PoolCore;
struct Member;

// Holds an activation that was offloaded. It may be dropped on any thread, and outlive its model.
struct Activation;

// A model's activations that wait for the backward pass outside the compute tier.
class Activations {
 public:
  Activations(PoolCore& pool, Member& member) : pool_(pool), member_(member) {}

  // Copies one out, after the work on `stream`, so that the caller can free it at once. Returns
  // null if it is better left where it is.
  std::shared_ptr<Activation> offload(const void* values, std::size_t bytes, Stream stream);
  // Copies it back, in order with the work on `stream`. It can be done any number of times.
  void restore(const Activation& activation, void* values, Stream stream);
  // Gives homes to so many before a pass brings them. Otherwise they get only the RAM that is
  // spare.
  void expect(const std::vector<std::size_t>& sizes);

 private:
  PoolCore& pool_;
  Member& member_;
};

}  // namespace overspill
