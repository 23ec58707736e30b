#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/engine.h"
#include "engine/tiers.h"
#include "placement/decoding_switch.h"
#include "placement/forecast.h"
#include "trace/diagnosis.h"
#include "trace/watch.h"

namespace overspill {

// The state behind an Engine, whose methods are spread over this folder by subject.
class Engine::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(std::vector<ParameterSpec> specs, const EngineOptions& options, Hardware hardware);

  // Every Engine method starts here. Throws in a forked child.
  std::unique_lock<std::mutex> take_turn();
  [[nodiscard]] bool in_forked_child() const;

  // From the one to the other, only this thread gets a turn. `end_request` takes none, and may be
  // called on any thread.
  std::uint64_t begin_request();
  void end_request(std::uint64_t number);
  [[nodiscard]] bool is_latest_request(std::uint64_t number) const { return number == requests_; }
  [[nodiscard]] bool has_open_request() const { return requester_ != std::thread::id(); }

  // These throw if there is no such parameter; `owned` also if the engine has no weight for it.
  Parameter& parameter(ParameterId id);
  Parameter& owned(ParameterId id);
  void check_address(Address address, const std::string& name);
  std::vector<Scattered> locate(std::span<const Values> values, bool for_saving);

  // Throws BudgetError.
  Tiers::Plan plan_for(const std::vector<Parameter>& wanted);
  // Plans homes anew, and moves everything there. If it throws, the earlier homes hold.
  void arrange();
  void arrange(Tiers::Plan plan);

  // ---- Training (training.cc)

  // A copy of `parameters`, with extents that have no home yet for the state that it adds.
  std::vector<Parameter> as_trained(std::span<const ParameterId> ids, bool optimized,
                                    std::optional<DType> moments);
  void prepare_training(std::span<const ParameterId> ids, bool optimized,
                        std::optional<DType> moments = std::nullopt);

  // ---- Decoding (decoding.cc)

  // Arranges for whole weights and gradients. Throws BudgetError, and then goes on decoding.
  void stop_decoding();
  void consider_decoding(const Pass& pass);
  // Whether a weight that is read in parts can be fetched whole, once room has been made for it.
  bool make_room_for_whole(Access access);

  // ---- Following what passes need (passes.cc)

  // If a backward pass has run, acts on what it showed.
  void conclude_pass();
  void learn_from_pass();
  // Arranges again if that is called for, and possible.
  void adapt(bool pass_is_over);

  // Tells the forecast of this use, then leases the extents.
  std::vector<Lease> lease(std::span<const ExtentId> ids, bool write, Context context,
                           const std::string& name);
  void note_forward_use(Parameter& parameter);
  // Adds `addend`, which may be null, applies the pending scale and measures the result.
  Lease rewrite_gradient(Parameter& parameter, const void* addend, Stream stream);
  // On the timeline, ends the running span of compute and starts one called `name`, if not empty.
  void mark_compute(Stream stream, const std::string& name);
  void note_activity();
  // The circumstances in which `counters` were counted.
  Run run_with(const Counters& counters, const Report::Rates& ceilings);

  std::vector<Parameter> parameters;
  Tiers tiers;
  Forecast forecast;
  std::uint64_t uses = 0;
  std::uint64_t uses_at_last_step = 0;
  DecodingSwitch decoding;
  std::optional<Counters> at_first_activity;
  double last_activity = 0;
  bool has_seen_backward = false;
  Watch watch;
  std::size_t addend_bytes = 0;  // Since freed memory was last released.
  bool any_source_buffered = false;
  bool backward_has_run = false;  // Since a pass was last concluded.
  bool window_is_short = false;   // It was planned for other passes than these.
  bool pool_has_changed = false;  // New pieces found no RAM, or old ones have freed some.

 private:
  std::mutex mutex_;
  std::condition_variable request_ended_;
  std::thread::id requester_;
  std::uint64_t requests_ = 0;
  pid_t process_;
  std::shared_ptr<Span> compute_span_ = std::make_shared<Span>();
};

// Throws Error if they, or the blocks, make no sense.
std::vector<Parameter> describe_parameters(const std::vector<ParameterSpec>& specs,
                                           const EngineOptions& options);

// How many uses ahead the store is told about. Its window is the tighter limit.
inline constexpr std::size_t kForecastLength = 192;

}  // namespace overspill
