#include "records/experts.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>

#include "kernels/products.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// With more rows for each expert than this, the caller's matrix products are the faster.
constexpr std::size_t kMostRowsForHostProducts = 2;

// Multiplies each row of the batch by one of its expert's matrices.
std::vector<std::byte> project(Processors& processors, const ExpertBatch& batch, std::size_t matrix,
                               DType dtype, HostProducts::Shape shape, const void* inputs) {
  std::vector<const void*> matrices;
  for (std::size_t i = 0; i < batch.experts.size(); ++i) {
    matrices.insert(matrices.end(), batch.row_counts[i],
                    batch.experts[i].matrices.at(matrix).get());
  }
  std::vector<std::byte> outputs(matrices.size() * shape.outputs * size_of(dtype));
  multiply(processors.kernels(), processors.workers(),
           {dtype, matrices, shape.outputs, shape.inputs, inputs, outputs.data()});
  return outputs;
}

}  // namespace

ExpertLoop::ExpertLoop(Processors& processors, const ExpertPass& pass, std::size_t experts)
    : processors_(processors), pass_(pass), uses_(experts), starts_(experts) {
  if (pass.tokens == 0 || pass.choices.size() % pass.tokens != 0) {
    throw Error("each token must choose the same number of experts");
  }
  for (std::size_t row = 0; row < pass.choices.size(); ++row) {
    const std::int64_t expert = pass.choices[row];
    if (expert < 0) throw Error("the router chose expert " + std::to_string(expert));
    if (std::cmp_greater_equal(expert, experts)) continue;
    ++uses_[expert];
    rows_.push_back(static_cast<std::int64_t>(row));
  }
  std::ranges::sort(rows_, {}, [&](std::int64_t row) { return std::pair(pass.choices[row], row); });
  std::exclusive_scan(uses_.begin(), uses_.end(), starts_.begin(), std::size_t{0});
  has_few_rows_ =
      rows_.size() <= kMostRowsForHostProducts * (experts - std::ranges::count(uses_, 0));
}

void ExpertLoop::run(std::vector<Expert> ready) const {
  ExpertBatch batch{std::move(ready), {}, {}};
  for (const Expert& expert : batch.experts) {
    const auto rows = std::span(rows_).subspan(starts_[expert.index], uses_[expert.index]);
    batch.row_counts.push_back(rows.size());
    batch.rows.insert(batch.rows.end(), rows.begin(), rows.end());
  }
  if (pass_.host && has_few_rows_) return run_on_host(batch, *pass_.host);
  pass_.compute(batch);
}

void ExpertLoop::run_on_host(const ExpertBatch& batch, const HostProducts& host) const {
  const std::size_t rows_per_token = pass_.choices.size() / pass_.tokens;
  const std::size_t input_bytes = host.up.inputs * size_of(host.dtype);
  const std::size_t output_bytes = host.down.outputs * size_of(host.dtype);

  std::vector<std::byte> inputs(batch.rows.size() * input_bytes);
  for (std::size_t i = 0; i < batch.rows.size(); ++i) {
    const std::size_t token = batch.rows[i] / rows_per_token;
    std::memcpy(&inputs[i * input_bytes],
                static_cast<const std::byte*>(host.inputs) + token * input_bytes, input_bytes);
  }
  // The caller may keep it.
  const auto projected = std::make_shared<std::vector<std::byte>>(
      project(processors_, batch, 0, host.dtype, host.up, inputs.data()));
  const auto activated = host.activate(batch.rows, {projected, projected->data()});
  const auto outputs = project(processors_, batch, 1, host.dtype, host.down, activated.get());
  for (std::size_t i = 0; i < batch.rows.size(); ++i) {
    std::memcpy(static_cast<std::byte*>(host.outputs) + batch.rows[i] * output_bytes,
                &outputs[i * output_bytes], output_bytes);
  }
}

}  // namespace overspill
