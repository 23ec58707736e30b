#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <list>
#include <mutex>

#include "placement/arrangement.h"
#include "placement/kv_claim.h"

namespace overspill {

// What all of a pool's KV caches hold and want, and the room that its arrangement leaves them.
// A cache is either pages of the engine's, or the caller's tensors on the compute tier.
// Thread-safe.
class KvRoom {
 public:
  struct Use {
    std::size_t wanted_tensor_bytes = 0;
    std::size_t tensor_bytes = 0;
    std::size_t working_bytes = 0;      // That the caller needs beside those, during a pass.
    std::size_t wanted_page_bytes = 0;  // Those of open sequences.
    std::size_t slab_bytes = 0;
    std::size_t ram_bytes = 0;  // Of the slabs, what pages fill.
    std::size_t disk_bytes = 0;
  };
  struct Tenant {
    Use use;
    bool is_attended_to = false;                 // By the host's cores.
    std::function<void(std::size_t)> shrink_to;  // Its slabs, if it has any.
  };
  // An arrangement's terms for the GPU and for RAM.
  struct Terms {
    std::array<KvClaim, 2> rules{};
    std::array<std::size_t, 2> claimed{};
    std::array<std::size_t, 2> room{};  // That, and all else that the weights leave.
  };

  // An automatic budget gives way to the caller's tensors by itself, so they claim none of it.
  KvRoom(Tier compute_tier, bool compute_budget_is_automatic)
      : tier_(compute_tier), is_automatic_(compute_budget_is_automatic) {}

  Tenant& admit(Tenant tenant);
  void dismiss(const Tenant& tenant);
  void update(Tenant& tenant, const std::function<void(Use&)>& change);

  [[nodiscard]] std::size_t claim(Tier tier, const KvClaim& rule) const;
  // Moves pages to disk until they keep to the terms. Nothing may be using a cache.
  void impose(const Terms& terms);
  // Whether the claims have changed enough to arrange again. It says so once for each change.
  bool calls_for_arranging();

  [[nodiscard]] std::size_t room_for_tensors(const Tenant& tenant) const;
  [[nodiscard]] std::size_t room_for_slabs(const Tenant& tenant) const;
  // What pages could come to have.
  [[nodiscard]] std::size_t most_ram_bytes() const;
  // The tensors that take a part of that tier's budget.
  [[nodiscard]] std::size_t charged_bytes(Tier tier) const;
  [[nodiscard]] bool is_attended_to() const;
  // Where the caches were when they were largest.
  [[nodiscard]] TierBytes at_largest() const;

 private:
  // These expect the lock to be held.
  [[nodiscard]] Use total() const;
  [[nodiscard]] std::size_t claim(Tier tier, const KvClaim& rule, const Use& all) const;
  [[nodiscard]] std::size_t charged(Tier tier, const Use& all) const;

  Tier tier_;
  bool is_automatic_;
  mutable std::mutex mutex_;
  std::list<Tenant> tenants_;
  Terms terms_;
  std::array<std::size_t, 2> asked_{};
  std::size_t times_too_large_ = 0;
  TierBytes largest_{};
};

}  // namespace overspill
