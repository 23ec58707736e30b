#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/types.h"
#include "overspill/report.h"
#include "records/tables.h"

namespace overspill {

class CheckpointReader;
class CheckpointWriter;
struct Hardware;
struct MatrixProducts;

// Keeps a tensor resident where the engine computes, and points at it. Dropping the last copy, on
// any thread, ends the lease once the work then queued on its stream has finished. A lease may
// outlive its engine.
using Lease = std::shared_ptr<void>;

enum class Access : std::uint8_t {
  kRead,
  kWrite,     // A weight's fp32 master starts again from the new values.
  kMayWrite,  // Changes are kept, and so are the master's extra bits.
};

// The caller's situation when it asks for a tensor.
struct Context {
  Stream stream = 0;
  bool backward = false;  // Helps to predict what it will ask for next.
  bool with_gradients = false;
};

// Holds an activation that was offloaded. It may be dropped on any thread, and outlive its engine.
struct Activation;
// Holds a request for records open. The same goes for it.
struct RecordRequest;
struct ExpertPass;

enum class Offloading : std::uint8_t { kNever, kWhenShort, kAlways };

struct EngineOptions {
  Budgets budgets{};
  std::optional<int> gpu{};  // A CUDA device. Without one, the caller computes in RAM.
  // The most that an automatic GPU budget may take a share of.
  std::size_t gpu_allowance_bytes = SIZE_MAX;
  // Where the weights that will be passed to `write` are now, if the caller frees them afterwards.
  std::optional<Tier> handed_over_from{};
  // Sets of weights that are fetched together.
  std::vector<std::vector<ParameterId>> blocks{};
  Offloading activations = Offloading::kWhenShort;
  std::optional<Decoding> decoding{};
  // The part of the budget where it computes that the caller fills, with weights from other ranks.
  std::size_t reserved_bytes = 0;
};

struct ParameterStep {
  ParameterId id = 0;
  AdamWStep hyperparameters{};
  // Of its first element among all that are optimized. It seeds the rounding of bf16 moments.
  std::uint64_t position = 0;
  // For external parameters only.
  Address weight{};
  Address gradient{};
  bool weight_was_edited = false;
};

// Keeps one model's weights, gradients and AdamW state on the GPU, in RAM and on disk, within byte
// budgets. Thread-safe; calls take turns. Throws Error and its subclasses. Once a background write
// or an update has failed, every call that needs data throws that error. It cannot be used in a
// forked child, where destroying it does nothing.
class Engine {
 public:
  // Checks the budgets, then reads the weights that have a source and a home in memory.
  Engine(std::vector<ParameterSpec> parameters, const EngineOptions& options);
  // For the library's own tests.
  Engine(std::vector<ParameterSpec> parameters, const EngineOptions& options, Hardware hardware);

  // Throws what the constructor would about the budgets or scratch folders, and opens no source.
  static void check(const std::vector<ParameterSpec>& parameters, const EngineOptions& options);

  // Whether decoding with these options, whose tables are of a pack and not predicted, would beat
  // streaming whole weights. It may time some reads. `window_fractions` are the shares of neurons
  // that fire for any of the last 1, 2, 4, ... tokens.
  static bool pack_is_faster(const std::vector<ParameterSpec>& parameters,
                             const EngineOptions& options,
                             std::span<const double> window_fractions);

  // Makes room for these parameters' gradients, and for their optimizer state if `optimized`. It
  // happens by itself on first use, but each time costs a new placement, so announce all at once.
  // Moments are fp32 or bf16, and unless told as they were. Changing that discards the state,
  // unless the budgets refuse the change.
  void prepare_training(std::span<const ParameterId> ids, bool optimized,
                        std::optional<DType> moments = std::nullopt);
  // Throws what that would about the budgets, and changes nothing.
  void check_training(std::span<const ParameterId> ids, DType moments);

  // Announces a forward pass, so that an automatic GPU budget can make room for its activations.
  // Returns true if it is about to measure them, so the caller should free the memory it caches.
  bool begin_pass(const Pass& pass);
  // The caller has run out of GPU memory, so an automatic budget shrinks before the next pass.
  void note_out_of_memory();

  // Copies an activation out, after the work on `stream`, so that the caller can free it at once.
  // Returns null if it is better left where it is.
  std::shared_ptr<Activation> offload_activation(const void* values, std::size_t bytes,
                                                 Stream stream);
  // Copies it back, in order with the work on `stream`. It can be done any number of times.
  void restore_activation(const Activation& activation, void* values, Stream stream);

  // Blocks until the weights are resident and up to date, and starts fetching what should follow.
  // While the engine decodes, a weight that is read in parts or fetched alone gets a null lease.
  std::vector<Lease> fetch_block(std::size_t block, Context context);
  // Starts fetching these blocks, soonest first, in place of what was forecast.
  void prefetch_blocks(std::span<const std::size_t> blocks);
  // Asking for all of such a weight ends the decoding. If there is still no room for it, a reader
  // gets a null lease, and should take a snapshot.
  Lease fetch_weight(ParameterId id, Access access, Context context);

  // Whether the engine is decoding, and rows of this weight are better read than fetched.
  [[nodiscard]] bool reads_rows(ParameterId id) const;
  // Copies rows to `to` in RAM, end to end, and blocks.
  void read_rows(ParameterId id, std::size_t row_elements, std::span<const std::int64_t> rows,
                 void* to);

  // Whether the calls below would serve this table now. If not, fetch its weights.
  [[nodiscard]] bool reads_records(std::size_t table) const;
  // Starts to read the records that any of `tokens` tokens uses, or returns null if the table is
  // not served. Until the request is dropped, other threads' calls wait, so that nothing moves.
  std::shared_ptr<RecordRequest> request_records(std::size_t table,
                                                 std::span<const std::int32_t> uses,
                                                 std::size_t tokens, Stream stream);
  struct Record {
    std::size_t index = 0;
    // One for each of the table's weights. They hold for the work queued before the next call.
    std::vector<std::shared_ptr<void>> parts;
  };
  // Blocks until more of them are resident, and returns none after the last. Throws Error if this
  // thread has meanwhile made another request, or done something that moves weights.
  std::vector<Record> next_records(const RecordRequest& request);
  // Requests the experts that the pass chose, and runs each as it arrives. Returns false, with
  // nothing done, if the table is not served.
  bool apply_experts(std::size_t table, const ExpertPass& pass, Stream stream);
  // Runs the neurons that are used, from a table with a pack. Results do not depend on the cache.
  // Returns false, with nothing done, if the table is not served.
  bool apply_neurons(std::size_t table, std::span<const std::int32_t> uses, const NeuronPass& pass,
                     Stream stream);
  // In RAM, multiplies each of a few vectors by a matrix of its own.
  void multiply(const MatrixProducts& products);

  // Adds to the gradient, in the parameter's dtype. `addend` is where the engine computes, and
  // must stay valid for the work now queued on `stream`.
  void accumulate_gradient(ParameterId id, const void* addend, Stream stream);
  // Makes it zero, as it is at first. Moves no data.
  void clear_gradient(ParameterId id);
  // Moves no data: the factor is applied when the gradient is next used.
  void scale_gradient(ParameterId id, double factor);
  // The Euclidean norm. Moves no data, unless the gradient was written through a lease.
  double gradient_norm(ParameterId id, Stream stream);
  // The values are to be multiplied by `scale`, which is 1 unless access is kRead.
  struct GradientLease {
    Lease values;
    double scale = 1;
  };
  GradientLease fetch_gradient(ParameterId id, Access access, Stream stream);

  // Starts AdamW and returns; each later use of a weight waits for its own update. It waits itself
  // if any weight is external or leased.
  void step(std::span<const ParameterStep> steps, Stream stream);
  // Blocks until all background work has finished.
  void synchronize();

  // Sets a weight or a piece of optimizer state, after the work on `stream`, and blocks.
  void write(ParameterId id, Field field, Address from, Stream stream);
  // A copy in host address space of these parameters' weights or optimizer state, end to end. Extra
  // bits that are not in use read as zero, which means the same when written back. The copy is
  // backed by an unnamed file in `folder` (by default, with the scratch), and takes almost no RAM.
  std::shared_ptr<void> snapshot(std::span<const ParameterId> ids, Field field,
                                 const std::string& folder = "");

  // Streams the values into a checkpoint, and blocks. Without one, it only takes their checksums.
  std::vector<Section> save(std::span<const Values> values, CheckpointWriter* to, Stream stream);
  // Reads sections and keeps nothing. Throws FormatError if one is damaged.
  void verify(std::span<const std::string> names, std::span<const Section> sections,
              const CheckpointReader& from);
  // The reverse of `save`, for state that has been prepared. If it fails part of the way, using the
  // weights is an error until they are restored or written, and the state is gone.
  void restore(std::span<const Values> values, std::span<const Section> sections,
               const CheckpointReader& from, Stream stream);
  // Whether the weight still has its source's values.
  [[nodiscard]] bool is_as_loaded(ParameterId id) const;

  // Whether the weight lives where the engine computes, so that a lease on it costs nothing.
  [[nodiscard]] bool is_resident(ParameterId id) const;
  // Of all the optimizer state.
  [[nodiscard]] std::size_t state_bytes() const;
  // Frees the memory that tensors pass through, until it is next needed.
  void trim();

  // `ceilings` are the machine's best rates, as far as they are known.
  [[nodiscard]] Report report(const Report::Rates& ceilings = {}) const;
  // To be called at each pass and step. It is cheap, and says whether to ask for a `warning`.
  bool is_losing_time();
  // What the run is losing time to, if that is avoidable. Only one call ever returns any text.
  std::string warning(const Report::Rates& ceilings);
  void start_trace();
  // Waits for background work, and returns the timeline as JSON that Perfetto opens.
  std::string stop_trace(Stream stream);

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace overspill
