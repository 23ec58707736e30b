#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/lease.h"
#include "engine/leaseholders.h"
#include "engine/member.h"
#include "engine/permit.h"
#include "engine/reporter.h"
#include "engine/tiers.h"
#include "placement/forecast.h"

namespace overspill {

// What the models of one pool share. It decides when their tensors are arranged anew, and leases
// them. It lives for as long as any handle, member or lease.
class PoolCore : public std::enable_shared_from_this<PoolCore> {
 public:
  PoolCore(Hardware hardware, PoolOptions options)
      : tiers_(std::move(hardware), std::move(options)), reporter_(tiers_, members_) {}

  Permits& permits() { return permits_; }
  Tiers& tiers() { return tiers_; }
  Store& store() { return tiers_.store(); }
  Processors& processors() { return tiers_.processors(); }
  Reporter& reporter() { return reporter_; }
  [[nodiscard]] const Members& members() const { return members_; }

  // A member with no parameters yet. It leaves, with all its extents, when the last copy is
  // dropped, which must not happen within a permit. If the pool is being arranged, it leaves after.
  std::shared_ptr<Member> admit();

  // Plans homes anew, and moves everything there. If it throws, the earlier homes hold.
  void arrange(Permit& permit);
  // The same for a blueprint that was made in this permit, since it became exclusive.
  void arrange(Permit& permit, Tiers::Blueprint blueprint);
  // The arrangement no longer suits: before the next block, or else once the pass is over.
  void rearrange_soon() { is_outdated_ = true; }
  void rearrange_after_pass() { is_outdated_after_pass_ = true; }
  [[nodiscard]] bool rearranges_soon() const { return is_outdated_; }
  [[nodiscard]] bool wants_to_adapt(bool pass_is_over);
  // Arranges again if that is called for, and possible.
  void adapt(Permit& permit, bool pass_is_over);
  // Ends any pause in training, which leaves no room for gradients and state, and keeps records
  // that an update would outdate. If it throws, the pause goes on.
  void resume_training(Permit& permit);

  // Returns true if the GPU's share is about to be measured. Follow it with `adapt`.
  bool begin_pass(Member& member, const Pass& pass);
  // If a backward pass has run since the last call, learns from it and returns true.
  bool conclude_pass(Permit& permit);

  // Tells the forecast of this use, then leases the extents. If other threads' leases leave no
  // room, it stands aside until some end.
  std::vector<Lease> lease(Permit& permit, Member& member, std::span<const ExtentId> ids,
                           bool write, Context context, const std::string& name);
  // As `lease`, for reading extents that are not streamed. With no stream, the lease ends as soon
  // as it is dropped.
  Holding hold(Permit& permit, Member& member, std::vector<ExtentId> ids,
               std::optional<Stream> stream, const std::string& name);
  // A split pass has leased what lay in the window. `give_back` ends those leases, without waiting,
  // and is called as soon as anything else needs the window.
  void lend_window(std::function<void()> give_back) { give_window_back_ = std::move(give_back); }
  void reclaim_window();
  // As arranging does: kernels that were captured before must not be replayed.
  void outdate_captures() { ++arrangements_; }
  // Starts fetching these, soonest first, in place of what was forecast.
  void prefetch(Permit& permit, std::span<const ExtentId> wanted);
  // Its optimizer state is about to be written, so any that takes no memory yet gets its homes.
  void use_state(Permit& permit, Member& member);
  // An optimizer's step has been started.
  void note_step();
  void await_background_work(Permit& permit);

  // Throws Error unless the pool can reach it.
  void check_address(Address address, const std::string& name);

 private:
  void dismiss(Permit& permit, Member& member);
  std::vector<std::byte*> acquire(Permit& permit, std::span<const ExtentId> ids, bool write,
                                  Context context);

  Permits permits_;
  Leaseholders leaseholders_;
  Members members_;
  Tiers tiers_;
  Reporter reporter_;
  Forecast forecast_;
  std::function<void()> give_window_back_;
  std::uint64_t arrangements_ = 0;
  bool backward_has_run_ = false;  // Since a pass was last concluded.
  bool is_outdated_ = false;
  bool is_outdated_after_pass_ = false;
};

}  // namespace overspill
