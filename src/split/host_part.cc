#include "split/host_part.h"

#include <algorithm>
#include <iterator>

#include "base/bytes.h"

namespace overspill {
namespace {

// About five microseconds of one core's reading, which is how long the others may wait for it.
constexpr std::size_t kTaskBytes = 32 * kKiB;

}  // namespace

void HostPart::begin(const MatrixForm& form, DType dtype, std::size_t pairs,
                     std::size_t pairs_per_input, const void* inputs, void* outputs) {
  form_ = &form;
  dtype_ = dtype;
  pairs_per_input_ = pairs_per_input;
  inputs_ = static_cast<const std::byte*>(inputs);
  outputs_ = static_cast<std::byte*>(outputs);
  rows_per_task_ = round_up(ceil_div(kTaskBytes * form.rows(), form.bytes()), kRowsPerTile);
  is_wanted_.assign(ceil_div(pairs, pairs_per_input), false);
  vectors_.reset(form, dtype, is_wanted_.size());
  unprepared_.clear();
  matrices_.clear();
  uses_.clear();
  tasks_ = 0;
}

void HostPart::add(const std::byte* matrix, std::size_t first_row,
                   std::span<const std::size_t> pairs) {
  if (first_row == form_->rows()) return;
  matrices_.push_back({matrix, first_row, uses_.size(), pairs.size(), tasks_});
  tasks_ += ceil_div(form_->rows() - first_row, rows_per_task_);
  for (const std::size_t pair : pairs) {
    const std::size_t input = pair / pairs_per_input_;
    if (!is_wanted_[input]) unprepared_.push_back(input);
    is_wanted_[input] = true;
    uses_.push_back({input, outputs_ + pair * form_->rows() * size_of(dtype_)});
  }
}

void HostPart::prepare_inputs() {
  const auto prepare = [this](std::size_t i) {
    vectors_.prepare(unprepared_[i], inputs_ + unprepared_[i] * form_->columns() * size_of(dtype_));
  };
  if (unprepared_.size() == 1) prepare(0);
  if (unprepared_.size() > 1) crew_.run(unprepared_.size(), prepare);
  unprepared_.clear();
}

std::size_t HostPart::compute() {
  if (tasks_ == 0) return 0;
  prepare_inputs();
  crew_.run(tasks_, [this](std::size_t task) {
    const Matrix& matrix =
        *std::prev(std::ranges::upper_bound(matrices_, task, {}, &Matrix::first_task));
    const std::size_t first = matrix.first_row + (task - matrix.first_task) * rows_per_task_;
    vectors_.multiply(*form_, matrix.data, first, std::min(first + rows_per_task_, form_->rows()),
                      std::span(uses_).subspan(matrix.first_use, matrix.uses));
  });
  std::size_t rows = 0;
  for (const Matrix& matrix : matrices_) rows += form_->rows() - matrix.first_row;
  matrices_.clear();
  uses_.clear();
  tasks_ = 0;
  return rows * form_->bytes() / form_->rows();
}

}  // namespace overspill
