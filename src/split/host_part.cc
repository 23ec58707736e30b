#include "split/host_part.h"

#include <algorithm>
#include <iterator>
#include <thread>
#include <utility>

#include "base/bytes.h"
#include "kernels/encoded.h"

namespace overspill {
namespace {

// About five microseconds of one core's reading, which is how long the others may wait for it.
constexpr std::size_t kLeastTaskBytes = 32 * kKiB;
// A large matrix is read faster in longer runs, and its last task matters less.
constexpr std::size_t kMostTaskBytes = 128 * kKiB;
constexpr std::size_t kLongTasksPerMatrix = 256;
// For each thread: about its share of a core's own cache.
constexpr std::size_t kMostFetchedBytes = kMiB;
constexpr std::size_t kLineBytes = 64;

}  // namespace

void HostPart::begin(const MatrixForm& form, DType dtype, std::size_t pairs,
                     std::size_t pairs_per_input, const void* inputs, void* outputs) {
  form_ = &form;
  dtype_ = dtype;
  pairs_per_input_ = pairs_per_input;
  inputs_ = static_cast<const std::byte*>(inputs);
  outputs_ = static_cast<std::byte*>(outputs);
  const std::size_t task_bytes =
      std::clamp<std::size_t>(form.bytes() / kLongTasksPerMatrix, kLeastTaskBytes, kMostTaskBytes);
  rows_per_task_ = round_up(ceil_div(task_bytes * form.rows(), form.bytes()), kRowsPerTile);
  const std::size_t count = ceil_div(pairs, pairs_per_input);
  if (states_.size() < count) states_ = std::vector<std::atomic<Input>>(count);
  for (std::size_t i = 0; i < count; ++i) states_[i].store(Input::kRaw, std::memory_order_relaxed);
  vectors_.reset(form, dtype, count);
  matrices_.clear();
  uses_.clear();
  tasks_ = 0;
}

void HostPart::add(const std::byte* matrix, std::size_t first_row,
                   std::span<const std::size_t> pairs) {
  if (first_row == form_->rows()) return;
  const std::size_t tasks = ceil_div(form_->rows() - first_row, rows_per_task_ * crew_.size());
  matrices_.push_back({matrix, first_row, uses_.size(), pairs.size(), tasks_, tasks});
  tasks_ += tasks;
  for (const std::size_t pair : pairs) {
    uses_.push_back({pair / pairs_per_input_, outputs_ + pair * form_->rows() * size_of(dtype_)});
  }
}

HostPart::Rows HostPart::rows_of(std::size_t task) const {
  const Matrix& matrix =
      *std::prev(std::ranges::upper_bound(matrices_, task % tasks_, {}, &Matrix::first_task));
  const std::size_t tiles = ceil_div(form_->rows() - matrix.first_row, kRowsPerTile);
  const auto start_of = [&](std::size_t piece) {
    const std::size_t tile = tiles * piece / (matrix.tasks * crew_.size());
    return std::min(matrix.first_row + tile * kRowsPerTile, form_->rows());
  };
  const std::size_t piece = task / tasks_ * matrix.tasks + task % tasks_ - matrix.first_task;
  return {matrix, start_of(piece), start_of(piece + 1)};
}

void HostPart::fetch_while(const std::function<bool()>& is_idle) {
  const std::size_t room =
      round_down(saturating_sub(kMostFetchedBytes, fetched_bytes_), kPageBytes);
  if (tasks_ == 0 || room == 0 || !is_idle()) return;
  fetched_bytes_ += added_bytes() / crew_.size();
  crew_.run(crew_.size(), [&](std::size_t own) {
    std::size_t left = room;
    for (std::size_t task = own * tasks_; task < (own + 1) * tasks_; ++task) {
      const auto [matrix, first, stop] = rows_of(task);
      for (const MatrixForm::Band& band : form_->bands()) {
        const element::BandArgs rows = rows_of_band(*form_, band, matrix.data, first, stop);
        for (std::size_t at = 0; at < std::size_t{rows.rows} * rows.row_bytes; at += kLineBytes) {
          if (left % kPageBytes == 0 && (left == 0 || !is_idle())) return;
          __builtin_prefetch(rows.codes + at, 0, 2);
          left -= kLineBytes;
        }
      }
    }
  });
}

void HostPart::prepare_if_raw(const VectorUse& use) {
  std::atomic<Input>& state = states_[use.index];
  Input raw = Input::kRaw;
  if (state != raw || !state.compare_exchange_strong(raw, Input::kTaken)) return;
  vectors_.prepare(use.index, inputs_ + use.index * form_->columns() * size_of(dtype_));
  state.store(Input::kPrepared, std::memory_order_release);
}

void HostPart::run_task(std::size_t task) {
  // Each thread needs every input, so they start by preparing different ones.
  for (auto i = task / tasks_; task % tasks_ == 0 && i < uses_.size(); i += crew_.size()) {
    prepare_if_raw(uses_[i]);
  }
  const auto [matrix, first, stop] = rows_of(task);
  if (first == stop) return;
  const auto uses = std::span(uses_).subspan(matrix.first_use, matrix.uses);
  for (const VectorUse& use : uses) prepare_if_raw(use);
  vectors_.fetch(*form_, matrix.data, first, stop);
  for (const VectorUse& use : uses) {
    for (Spin spin; states_[use.index] != Input::kPrepared;) spin.pause();
  }
  vectors_.multiply(*form_, matrix.data, first, stop, uses, /*goes_on=*/true);
}

std::size_t HostPart::added_bytes() const {
  std::size_t rows = 0;
  for (const Matrix& matrix : matrices_) rows += form_->rows() - matrix.first_row;
  return rows * form_->bytes() / form_->rows();
}

std::size_t HostPart::compute(const std::function<void()>& meanwhile) {
  const bool is_partly_fetched = std::exchange(fetched_bytes_, 0) > kMostFetchedBytes;
  if (tasks_ == 0) return 0;
  const std::thread::id caller = std::this_thread::get_id();
  crew_.run(tasks_ * crew_.size(), [&](std::size_t task) {
    if (meanwhile && std::this_thread::get_id() == caller) meanwhile();
    // Tasks that were fetched take turns with later ones, or RAM would be idle during them.
    const std::size_t turn = task % tasks_;
    run_task(is_partly_fetched ? task - turn + turn / 2 + turn % 2 * ceil_div(tasks_, 2) : task);
  });
  const std::size_t bytes = added_bytes();
  matrices_.clear();
  uses_.clear();
  tasks_ = 0;
  return bytes;
}

}  // namespace overspill
