#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/types.h"

namespace overspill {

// Keeps a tensor resident on the compute tier, and points at it. Dropping the last copy, on any
// thread, ends the lease once the work then queued on its stream has finished. A lease may outlive
// the handles on its model and its pool.
using Lease = std::shared_ptr<void>;

enum class Access : std::uint8_t {
  kRead,
  kWrite,     // A weight's fp32 master starts again from the new values.
  kMayWrite,  // Changes are kept, and so are the master's extra bits.
};

// One lease on several weights that live on the compute tier.
struct Holding {
  Lease lease;
  std::vector<std::uintptr_t> addresses;
  std::uint64_t arrangement = 0;  // How many times the pool has been arranged.
};

// The caller's situation when it asks for a tensor.
struct Context {
  Stream stream = 0;
  bool backward = false;  // Helps to predict what it will ask for next.
  bool with_gradients = false;
};

}  // namespace overspill
