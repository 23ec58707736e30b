#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/activations.h"
#include "engine/checkpoints.h"
#include "engine/decoder.h"
#include "engine/gradients.h"
#include "engine/optimizer.h"
#include "engine/pool.h"
#include "engine/weights.h"

namespace overspill {

class Splitter;

// One model's parameters in a pool. They leave it once this handle and their leases are gone.
class Model {
 public:
  // Checks the budgets, then reads the weights that have a source and a home in memory.
  Model(const Pool& pool, const std::vector<ParameterSpec>& parameters,
        const ModelOptions& options);
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  // Throws what the constructor would about the budgets, and opens no source.
  static void check(const Pool& pool, const std::vector<ParameterSpec>& parameters,
                    const ModelOptions& options);
  // Whether decoding with these options, whose tables are of a pack and not predicted, would beat
  // streaming whole weights. It may time some reads. `window_fractions` are the shares of neurons
  // that fire for any of the last 1, 2, 4, ... tokens.
  static bool pack_is_faster(const Pool& pool, const std::vector<ParameterSpec>& parameters,
                             const ModelOptions& options, std::span<const double> window_fractions);

  // Adds parameters, whose ids follow all earlier ones, and replaces the blocks. `looked_up` are
  // the embedding tables among them. If it throws, nothing has changed.
  void add(const std::vector<ParameterSpec>& parameters, const Blocks& blocks,
           std::span<const ParameterId> looked_up = {});
  // Frees all that it has in the pool. In its blocks it gets a null lease.
  void remove(ParameterId id);
  // Says how much the caller itself keeps on the compute tier, so that the budget there counts it.
  // Returns false, with nothing changed, if that has grown too large and should join instead.
  bool count_callers(std::size_t weight_bytes, std::size_t gradient_bytes);

  // Announces a forward pass, so that an automatic GPU budget can make room for its activations.
  // Returns true if it is about to measure them, so the caller should free the memory it caches.
  bool begin_pass(const Pass& pass);

  // The pool's report since this model joined. Its placement is that of this model and of those
  // `others` that are in the same pool.
  [[nodiscard]] Report report(const Report::Rates& ceilings = {},
                              std::span<const Model* const> others = {}) const;

  [[nodiscard]] Pool& pool() const;
  [[nodiscard]] Weights& weights() const;
  [[nodiscard]] Gradients& gradients() const;
  [[nodiscard]] Optimizer& optimizer() const;
  [[nodiscard]] Decoder& decoder() const;
  [[nodiscard]] Splitter& splitter() const;
  [[nodiscard]] Activations& activations() const;
  [[nodiscard]] Checkpoints& checkpoints() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace overspill
