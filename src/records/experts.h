#pragma once

// One pass through a layer of routed experts. A row is one choice of one token: with `k` choices
// each, token `t` has rows `t * k` to `t * k + k - 1`.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "device/processors.h"

namespace overspill {

// An expert's two matrices, where the engine computes: up, and then down.
struct Expert {
  std::size_t index = 0;
  std::vector<std::shared_ptr<void>> matrices;
};

// All of a layer's experts, each of whose matrices takes the same bytes of its stack.
struct ExpertStacks {
  std::size_t experts = 0;
  std::vector<std::pair<std::shared_ptr<void>, std::size_t>> stacks;  // With those bytes.
};

// The experts that became ready together, and their work.
struct ExpertBatch {
  std::vector<Expert> experts;
  std::vector<std::size_t> row_counts;  // Of each expert.
  std::vector<std::int64_t> rows;       // Those of each expert in turn.
};

// What the engine needs to do a layer's products itself. Values are contiguous, in RAM and of
// `dtype`.
struct HostProducts {
  using Values = std::shared_ptr<void>;

  const MatrixForm& up;
  const MatrixForm& down;
  DType dtype = DType::kFloat32;
  std::size_t most_rows_per_expert = 0;  // On average. With more, `compute` is the faster.
  const void* inputs = nullptr;          // For each token.
  void* outputs = nullptr;               // For each row.
  // Given these rows' products with the up matrices, returns their inputs to the down matrices.
  std::function<Values(std::span<const std::int64_t> rows, Values projected)> activate;
};

struct ExpertPass {
  std::size_t tokens = 0;
  // The expert of each row. Any number past the last expert stands for none.
  std::span<const std::int64_t> choices;
  // Does all of a batch's work. Its matrices hold for the work that it queues.
  std::function<void(const ExpertBatch&)> compute;
  // If set, it takes the place of `compute` in a pass with few rows for each expert.
  std::optional<HostProducts> host{};
};

// A token or two, each times the matrices that it chose from one stack. All are in RAM.
struct ChosenProducts {
  const MatrixForm& form;
  const std::byte* stack = nullptr;
  std::size_t experts = 0;
  std::span<const std::int64_t> choices;  // As in ExpertPass. A row with no expert gets zeros.
  std::size_t tokens = 0;
  const std::byte* inputs = nullptr;
  std::byte* outputs = nullptr;
  DType dtype = DType::kFloat32;
};

// Throws Error if the choices are not valid.
void multiply_chosen(Processors& processors, const ChosenProducts& products);

// Groups a pass's rows by expert, and then runs the experts in whatever order they are ready. Who
// does the products depends on the choices alone.
class ExpertLoop {
 public:
  // `pass` must outlive it. Throws Error if its choices are not valid.
  ExpertLoop(Processors& processors, const ExpertPass& pass, std::size_t experts);

  // For each expert, how many rows it has.
  [[nodiscard]] std::span<const std::int32_t> uses() const { return uses_; }
  // Call it once for each expert that is used. Throws what the pass's functions do.
  void run(std::vector<Expert> ready) const;
  void run(const ExpertStacks& all) const;

 private:
  void run_on_host(const ExpertBatch& batch, const HostProducts& host) const;

  Processors& processors_;
  const ExpertPass& pass_;
  std::vector<std::int32_t> uses_;
  std::vector<std::int64_t> rows_;   // By expert.
  std::vector<std::size_t> starts_;  // Of each expert's, in `rows_`.
  bool runs_on_host_ = false;
};

}  // namespace overspill
