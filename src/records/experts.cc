#include "records/experts.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>

#include "kernels/encoded.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// Multiplies each row of the batch by one of its expert's matrices.
std::vector<std::byte> project(Processors& processors, const ExpertBatch& batch, std::size_t matrix,
                               DType dtype, const MatrixForm& form, const void* inputs) {
  std::vector<const void*> matrices;
  for (std::size_t i = 0; i < batch.experts.size(); ++i) {
    matrices.insert(matrices.end(), batch.row_counts[i],
                    batch.experts[i].matrices.at(matrix).get());
  }
  std::vector<std::byte> outputs(matrices.size() * form.rows() * size_of(dtype));
  multiply(processors.kernels(), processors.workers(),
           {form, matrices, inputs, outputs.data(), dtype});
  return outputs;
}

void check_choices(std::span<const std::int64_t> choices, std::size_t tokens) {
  if (tokens == 0 || choices.size() % tokens != 0) {
    throw Error("each token must choose the same number of experts");
  }
  for (const std::int64_t expert : choices) {
    if (expert < 0) throw Error("the router chose expert " + std::to_string(expert));
  }
}

}  // namespace

void multiply_chosen(Processors& processors, const ChosenProducts& products) {
  const auto& [form, stack, experts, choices, tokens, inputs, outputs, dtype] = products;
  check_choices(choices, tokens);
  const std::size_t input_bytes = form.columns() * size_of(dtype);
  const std::size_t output_bytes = form.rows() * size_of(dtype);
  std::vector<const void*> matrices;
  std::vector<std::byte> repeated;
  repeated.reserve(choices.size() * input_bytes);
  for (std::size_t row = 0; row < choices.size(); ++row) {
    matrices.push_back(stack + std::min<std::size_t>(choices[row], experts - 1) * form.bytes());
    const std::byte* input = inputs + row / (choices.size() / tokens) * input_bytes;
    repeated.insert(repeated.end(), input, input + input_bytes);
  }
  multiply(processors.kernels(), processors.workers(),
           {form, matrices, repeated.data(), outputs, dtype});
  for (std::size_t row = 0; row < choices.size(); ++row) {
    if (std::cmp_less(choices[row], experts)) continue;
    std::memset(outputs + row * output_bytes, 0, output_bytes);
  }
}

ExpertLoop::ExpertLoop(Processors& processors, const ExpertPass& pass, std::size_t experts)
    : processors_(processors), pass_(pass), uses_(experts), starts_(experts) {
  check_choices(pass.choices, pass.tokens);
  for (const std::int64_t expert : pass.choices) {
    if (std::cmp_less(expert, experts)) ++uses_[expert];
  }
  std::exclusive_scan(uses_.begin(), uses_.end(), starts_.begin(), std::size_t{0});
  rows_.resize(std::reduce(uses_.begin(), uses_.end(), std::size_t{0}));
  std::vector<std::size_t> ends = starts_;
  for (std::size_t row = 0; row < pass.choices.size(); ++row) {
    const std::int64_t expert = pass.choices[row];
    if (std::cmp_less(expert, experts)) rows_[ends[expert]++] = static_cast<std::int64_t>(row);
  }
  const std::size_t used = experts - std::ranges::count(uses_, 0);
  runs_on_host_ = pass.host && rows_.size() <= pass.host->most_rows_per_expert * used;
}

void ExpertLoop::run(std::vector<Expert> ready) const {
  ExpertBatch batch{std::move(ready), {}, {}};
  for (const Expert& expert : batch.experts) {
    const auto rows = std::span(rows_).subspan(starts_[expert.index], uses_[expert.index]);
    batch.row_counts.push_back(rows.size());
    batch.rows.insert(batch.rows.end(), rows.begin(), rows.end());
  }
  if (pass_.host && runs_on_host_) return run_on_host(batch, *pass_.host);
  pass_.compute(batch);
}

void ExpertLoop::run(const ExpertStacks& all) const {
  std::vector<Expert> used;
  for (std::size_t index = 0; index < uses_.size(); ++index) {
    if (uses_[index] == 0) continue;
    Expert& expert = used.emplace_back(Expert{index, {}});
    for (const auto& [stack, bytes] : all.stacks) {
      expert.matrices.emplace_back(stack, static_cast<std::byte*>(stack.get()) + index * bytes);
    }
  }
  if (!used.empty()) run(std::move(used));
}

void ExpertLoop::run_on_host(const ExpertBatch& batch, const HostProducts& host) const {
  const std::size_t rows_per_token = pass_.choices.size() / pass_.tokens;
  const std::size_t input_bytes = host.up.columns() * size_of(host.dtype);
  const std::size_t output_bytes = host.down.rows() * size_of(host.dtype);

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
