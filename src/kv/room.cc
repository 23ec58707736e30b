#include "kv/room.h"

#include <algorithm>
#include <utility>

namespace overspill {
namespace {

constexpr std::size_t kRamIndex = index_of(Tier::kRam);
// A claim shrinks after it has been found far too large this often in a row.
constexpr std::size_t kMostTimesTooLarge = 256;

}  // namespace

KvRoom::Tenant& KvRoom::admit(Tenant tenant) {
  const std::scoped_lock lock(mutex_);
  return tenants_.emplace_back(std::move(tenant));
}

void KvRoom::dismiss(const Tenant& tenant) {
  const std::scoped_lock lock(mutex_);
  tenants_.remove_if([&](const Tenant& each) { return &each == &tenant; });
}

void KvRoom::update(Tenant& tenant, const std::function<void(Use&)>& change) {
  const std::scoped_lock lock(mutex_);
  change(tenant.use);
  const Use all = total();
  TierBytes now{0, all.ram_bytes, all.disk_bytes};
  now[index_of(tier_)] += all.tensor_bytes;
  if (now[0] + now[1] + now[2] >= largest_[0] + largest_[1] + largest_[2]) largest_ = now;
}

KvRoom::Use KvRoom::total() const {
  Use all;
  for (const Tenant& tenant : tenants_) {
    for (const auto field :
         {&Use::wanted_tensor_bytes, &Use::tensor_bytes, &Use::working_bytes,
          &Use::wanted_page_bytes, &Use::slab_bytes, &Use::ram_bytes, &Use::disk_bytes}) {
      all.*field += tenant.use.*field;
    }
  }
  return all;
}

std::size_t KvRoom::claim(Tier tier, const KvClaim& rule, const Use& all) const {
  std::size_t page_bytes = tier == Tier::kRam ? all.wanted_page_bytes : 0;
  if (tier == tier_) page_bytes += KvClaim::left_to_passes(2 * page_bytes);
  return rule.of(tier == tier_ && !is_automatic_ ? all.wanted_tensor_bytes : 0, page_bytes);
}

std::size_t KvRoom::claim(Tier tier, const KvClaim& rule) const {
  const std::scoped_lock lock(mutex_);
  return claim(tier, rule, total());
}

std::size_t KvRoom::charged(Tier tier, const Use& all) const {
  const bool counts =
      tier == tier_ && !is_automatic_ && all.tensor_bytes > terms_.rules[index_of(tier)].trifle();
  return counts ? all.tensor_bytes : 0;
}

std::size_t KvRoom::charged_bytes(Tier tier) const {
  const std::scoped_lock lock(mutex_);
  return charged(tier, total());
}

void KvRoom::impose(const Terms& terms) {
  std::vector<const Tenant*> with_slabs;
  {
    const std::scoped_lock lock(mutex_);
    terms_ = terms;
    asked_ = terms.claimed;
    for (const Tenant& tenant : tenants_) {
      if (tenant.shrink_to) with_slabs.push_back(&tenant);
    }
  }
  for (const Tenant* tenant : with_slabs) tenant->shrink_to(room_for_slabs(*tenant));
}

bool KvRoom::calls_for_arranging() {
  const std::scoped_lock lock(mutex_);
  const Use all = total();
  bool is_short = false;
  bool is_too_large = false;
  for (const Tier tier : {Tier::kGpu, Tier::kRam}) {
    const std::size_t i = index_of(tier);
    const std::size_t wanted = claim(tier, terms_.rules[i], all);
    is_short |= wanted > std::max(terms_.room[i], asked_[i]);
    is_too_large |= 4 * wanted < terms_.claimed[i];
    asked_[i] = std::max(asked_[i], wanted);
  }
  times_too_large_ = is_too_large ? times_too_large_ + 1 : 0;
  return is_short || times_too_large_ == kMostTimesTooLarge;
}

std::size_t KvRoom::room_for_tensors(const Tenant& tenant) const {
  const std::scoped_lock lock(mutex_);
  const Use all = total();
  const KvClaim& rule = terms_.rules[index_of(tier_)];
  std::size_t room = terms_.room[index_of(tier_)];
  if (is_automatic_) room = std::max(room, rule.budget_bytes / 2);
  // Pages that are still being filled need some RAM.
  if (tier_ == Tier::kRam) room = saturating_sub(room, std::max(all.slab_bytes, room / 16));
  return saturating_sub(std::max(room, rule.trifle()), all.tensor_bytes - tenant.use.tensor_bytes);
}

std::size_t KvRoom::room_for_slabs(const Tenant& tenant) const {
  const std::scoped_lock lock(mutex_);
  const Use all = total();
  const std::size_t room = terms_.room[kRamIndex];
  std::size_t others = all.slab_bytes - tenant.use.slab_bytes;
  if (tier_ == Tier::kRam) {
    others += std::max(charged(tier_, all) + all.working_bytes, KvClaim::left_to_passes(room));
  }
  return saturating_sub(room, others);
}

std::size_t KvRoom::most_ram_bytes() const {
  const std::scoped_lock lock(mutex_);
  return std::max(terms_.room[kRamIndex], terms_.rules[kRamIndex].most());
}

bool KvRoom::is_attended_to() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(tenants_, &Tenant::is_attended_to);
}

TierBytes KvRoom::at_largest() const {
  const std::scoped_lock lock(mutex_);
  return largest_;
}

}  // namespace overspill
