// The side of SplitServer that its own thread runs.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "overspill/error.h"
#include "split/server.h"

namespace overspill {
namespace {

using element::U32;
using Located = RecordCache::Located;

std::size_t output_bytes(const element::Question& question, const MatrixForm& form) {
  return form.rows() * size_of(static_cast<DType>(question.dtype));
}

}  // namespace

void SplitServer::serve() {
  for (Spin spin; is_open_; spin.pause_or_sleep()) {
    const U32 asked = std::atomic_ref(mailbox_.asked).load(std::memory_order_acquire);
    if (asked == std::exchange(asked_, asked)) continue;
    const Question question = mailbox_.question;
    // The stream goes on to the end of its pass, whatever has gone wrong.
    if (!error_) error_ = capture_error([&] { answer(question); });
    if (error_) answer_with_zeros(question);
    std::atomic_ref(mailbox_.answered).store(asked_, std::memory_order_release);
    spin = {};
  }
}

const MatrixForm& SplitServer::form_at(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  return forms_[index];
}

void SplitServer::answer(const Question& question) {
  if (const Job earlier = std::exchange(on_link_, {}); earlier.balance != nullptr) {
    const double seconds = 1e-9 * mailbox_.gpu_nanoseconds;
    earlier.balance->note_link(earlier.bytes, seconds);
    if (earlier.bytes > 0) processors_.recorder().add_work(Lane::kToDevice, earlier.bytes, seconds);
  }
  const MatrixForm& form = form_at(question.form);
  const bool has_experts = question.matrix == nullptr;
  Balance& balance = balances_[{question.form, question.pairs, has_experts}];
  host_.begin(form, static_cast<DType>(question.dtype), question.pairs, question.pairs_per_input,
              &mailbox_.inputs[0], &mailbox_.outputs[0]);
  has_experts ? answer_for_experts(question, form, balance)
              : answer_for_matrix(question, form, balance);
}

void SplitServer::answer_for_matrix(const Question& question, const MatrixForm& form,
                                    Balance& balance) {
  const auto* matrix = static_cast<const std::byte*>(question.matrix);
  // Whole grids, so that the host's rows are the last of each output too.
  const std::size_t step = std::lcm(form.grid_rows(), kRowsPerTile);
  const bool is_pinned = gpu_.reach(matrix, form.bytes()) != nullptr;
  const std::size_t rows = is_pinned ? balance.for_gpu(form.rows() / step) * step : 0;
  mailbox_.order.rows = static_cast<U32>(rows);
  send_order(&balance, rows * form.bytes() / form.rows());
  std::vector<std::size_t> pairs(question.pairs);
  std::iota(pairs.begin(), pairs.end(), 0);
  host_.add(matrix, rows, pairs);
  compute_on_host(&balance);
}

void SplitServer::answer_for_experts(const Question& question, const MatrixForm& form,
                                     Balance& balance) {
  const bool begins = question.part == 0 || located_table_ != question.table;
  if (begins) locate_experts(question);
  const auto is_in_ram = [](const Located& each) { return each.tier == Tier::kRam; };
  const auto in_ram = static_cast<std::size_t>(std::ranges::count_if(located_, is_in_ram));
  const bool awaits_disk = begins && located_.size() < wanted_experts_;
  const std::size_t for_link = awaits_disk ? 0 : balance.for_gpu(in_ram);

  std::size_t on_link = 0;
  std::fill_n(&mailbox_.order.matrices[0], question.pairs, nullptr);
  for (const Located& expert : located_) {
    const std::byte* matrix = matrix_of(question, expert);
    if (is_in_ram(expert)) {
      // The link would carry a matrix again for each of its pairs.
      const bool suits = on_link < for_link && pairs_of(expert).size() == 1;
      matrix = suits ? gpu_.reach(matrix, form.bytes()) : nullptr;
      if (matrix == nullptr) add_to_host(question, expert);
      on_link += matrix != nullptr ? 1 : 0;
    }
    for (const std::size_t pair : pairs_of(expert)) mailbox_.order.matrices[pair] = matrix;
  }
  Balance* learns = in_ram > 0 && !awaits_disk ? &balance : nullptr;
  send_order(learns, on_link * form.bytes());
  for (const std::size_t pair : pairs_.back()) {
    std::memset(&mailbox_.outputs[pair * output_bytes(question, form)], 0,
                output_bytes(question, form));
  }
  compute_on_host(learns);
  if (awaits_disk) compute_arrivals(question);
}

void SplitServer::locate_experts(const Question& question) {
  const Table& table = tables_.at(question.table);
  pairs_.resize(table.experts + 1);
  for (auto& each : pairs_) each.clear();
  std::vector<std::int32_t> uses(table.experts);
  wanted_experts_ = 0;
  for (std::size_t pair = 0; pair < question.pairs; ++pair) {
    const long long choice = mailbox_.choices[pair];
    if (choice < 0) throw Error("the router chose expert " + std::to_string(choice));
    const std::size_t expert = std::min<std::size_t>(choice, table.experts);
    pairs_[expert].push_back(pair);
    if (expert < table.experts && uses[expert]++ == 0) ++wanted_experts_;
  }
  RecordCache::Request request = table.request;
  request.uses = uses;
  request.tokens = question.pairs / question.pairs_per_input;
  located_ = cache_->locate(std::move(request));
  located_table_ = question.table;
}

void SplitServer::compute_arrivals(const Question& question) {
  while (true) {
    const double start = now_seconds();
    const std::vector<Located> arrived = cache_->await_reads();
    if (arrived.empty()) return;
    processors_.recorder().add_stall(StallCause::kDiskRead, false,
                                     tables_[question.table].request.name, start, now_seconds());
    for (const Located& expert : arrived) add_to_host(question, located_.emplace_back(expert));
    compute_on_host(nullptr);
  }
}

void SplitServer::add_to_host(const Question& question, const Located& expert) {
  host_.add(matrix_of(question, expert), 0, pairs_of(expert));
}

const std::byte* SplitServer::matrix_of(const Question& question, const Located& expert) const {
  const Table& table = tables_[question.table];
  return expert.slot != nullptr ? expert.slot + table.offsets_in_slot[question.part]
                                : (*table.request.homes)[question.part].of(expert.record);
}

std::span<const std::size_t> SplitServer::pairs_of(const Located& expert) const {
  return pairs_[expert.record];
}

void SplitServer::send_order(Balance* balance, std::size_t link_bytes) {
  std::atomic_ref(mailbox_.ordered).store(asked_, std::memory_order_release);
  on_link_ = {balance, link_bytes};
}

void SplitServer::compute_on_host(Balance* balance) {
  const double start = now_seconds();
  const std::size_t bytes = host_.compute();
  const double seconds = now_seconds() - start;
  if (balance != nullptr) balance->note_cores(bytes, seconds);
  if (bytes > 0) processors_.recorder().add_work(Lane::kHostProducts, bytes, seconds);
}

void SplitServer::answer_with_zeros(const Question& question) {
  // Reads that are still running must not outlive the pass.
  if (cache_ != nullptr) {
    capture_error([this] {
      while (!cache_->await_reads().empty()) {
      }
    });
  }
  if (mailbox_.ordered != asked_) {
    mailbox_.order = {};
    send_order(nullptr, 0);
  }
  std::memset(&mailbox_.outputs[0], 0,
              question.pairs * output_bytes(question, form_at(question.form)));
}

}  // namespace overspill
