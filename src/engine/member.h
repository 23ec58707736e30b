#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/booking.h"
#include "optim/state_layout.h"
#include "placement/decoding_switch.h"
#include "placement/options.h"
#include "store/extent.h"
#include "trace/recorder.h"

namespace overspill {

// One parameter's extents, and what decides where they live.
struct Parameter {
  std::string name;
  std::size_t elements = 0;  // None once it has left.
  DType dtype = DType::kFloat32;
  bool external = false;
  bool trainable = false;
  bool accumulates = false;    // Its gradient has been added to within a step.
  bool awaits_weight = false;  // It has no source, and has not been written yet.
  bool is_late = false;        // It joined after its model, as an adapter does.
  bool is_torn = false;        // A restore of its weight stopped part of the way.
  // When it was first fetched since a step; updates follow this order.
  std::uint64_t first_use = 0;

  ExtentId weight = 0;
  ExtentId gradient = 0;

  struct State {
    std::vector<ExtentId> chunks;  // None until it is optimized.
    DType moments_dtype = DType::kFloat32;
    std::size_t chunk_elements = kPageBytes;
    bool has_moments = false;
    bool has_master_extra = false;
  };
  State state;

  // What the present arrangement made of it.
  struct Arranged {
    Tier weight_home = Tier::kDisk;
    bool is_read_in_parts = false;       // There is no room to fetch it whole.
    bool is_left_out_of_blocks = false;  // That, or it is better fetched by itself for each use.
    bool is_split = false;               // Split passes multiply by it where it lives, in RAM.
    std::vector<Tier> awaited_homes{};   // Of state that takes no memory yet.
  };
  Arranged arranged;

  [[nodiscard]] bool has_weight() const { return !external && elements > 0; }
  [[nodiscard]] std::size_t bytes() const { return elements * size_of(dtype); }
  [[nodiscard]] StateLayout layout() const {
    return {elements, dtype, state.moments_dtype, state.chunk_elements};
  }
  [[nodiscard]] std::vector<ExtentId> extents() const;
  // Throws Error if it is torn.
  void check_whole() const;
  // Throws Error if it is encoded.
  void check_changeable() const;
};

// When a model, or any model of a pool, has been in use.
struct Activity {
  std::optional<Counters> at_first;
  double last_seconds = 0;
  bool has_seen_backward = false;
};

// A model as its pool sees it. It is used only within a permit.
struct Member : std::enable_shared_from_this<Member> {
  // Adds parameters that have no extents yet. Throws Error if they or the blocks make no sense.
  void describe(std::span<const ParameterSpec> specs, Blocks blocks);

  // These throw Error if there is no such parameter; `owned` also if it has no weight here.
  Parameter& parameter(ParameterId id);
  Parameter& owned(ParameterId id);
  [[nodiscard]] const std::vector<ParameterId>& block(std::size_t index) const;
  // The order in which a block's weights are fetched, as positions in it. While decoding, the
  // window has no room to spare, and small weights that came first would take a large one's place.
  [[nodiscard]] std::vector<std::size_t> order_within(std::span<const ParameterId> ids) const;
  [[nodiscard]] std::span<const RecordTable> tables() const;
  [[nodiscard]] std::vector<ExtentId> extents() const;

  void note_forward_use(Parameter& used);
  // Not the late ones, which can be trained while it decodes.
  [[nodiscard]] bool trains_own_weights() const;
  [[nodiscard]] bool pauses_training() const { return decoding.pauses_training(); }
  [[nodiscard]] bool wants_to_decode() const;
  [[nodiscard]] bool awaits_homes() const;

  // Of its weights and state. Unlike the rest, they are booked before a permit is taken.
  Bookings values;
  std::deque<Parameter> parameters;  // By id.
  bool has_joined = false;
  ModelOptions options;
  DecodingSwitch decoding;
  // The caller's own weights and gradients that count in the compute tier's budget.
  std::size_t callers_weight_bytes = 0;
  std::size_t callers_gradient_bytes = 0;
  bool state_is_in_use = false;
  bool any_source_buffered = false;
  // Whether it has begun any pass, and one with gradients.
  bool has_run = false;
  bool has_trained = false;

  // What the present arrangement made of it.
  bool decodes = false;
  std::size_t first_table = 0;  // In the cache of records.
  bool splits = false;          // It is in a split pass.
  bool splits_records = false;  // The cache of records is then that pass's server's.

  std::uint64_t uses = 0;
  std::uint64_t uses_at_last_step = 0;
  Counters at_joining;
  Activity activity;
};

using Members = std::vector<Member*>;

}  // namespace overspill
