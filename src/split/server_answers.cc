// The side of SplitServer that its own thread runs.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/bytes.h"
#include "overspill/error.h"
#include "split/server.h"

namespace overspill {
namespace {

using element::U32;
using Located = RecordCache::Located;

std::size_t output_bytes(const element::Question& question, const MatrixForm& form) {
  if (question.topic == element::Topic::kRows) return form.bytes() / form.rows();
  if (question.topic == element::Topic::kNeurons) return form.columns() * sizeof(double);
  return form.rows() * size_of(static_cast<DType>(question.dtype));
}

// Whether two passes could begin with them. One may have more tokens.
bool begins_alike(const element::Question& a, const element::Question& b) {
  return a.topic == b.topic && a.matrix == b.matrix && a.table == b.table && a.part + b.part == 0;
}

// A matrix is divided between whole grids, so that the host's rows are the last of each output too.
std::size_t rows_per_share(const MatrixForm& form) {
  return std::lcm(form.grid_rows(), kRowsPerTile);
}

}  // namespace

void SplitServer::serve() {
  begin_pass();
  for (Spin spin; is_open_; spin.pause_or_sleep()) {
    const U32 asked = std::atomic_ref(mailbox_.asked).load(std::memory_order_acquire);
    if (asked == std::exchange(asked_, asked)) continue;
    const Question question = mailbox_.question;
    // The stream goes on to the end of its pass, whatever has gone wrong.
    if (!error_) error_ = capture_error([&] { answer(question); });
    has_error_ = error_ != nullptr;
    if (error_) answer_with_zeros(question);
    std::atomic_ref(mailbox_.answered).store(asked_, std::memory_order_release);
    if (!error_ && questions_.size() < earlier_questions_.size()) {
      error_ =
          capture_error([&] { expect(std::span(earlier_questions_).subspan(questions_.size())); });
    }
    spin = {};
  }
}

void SplitServer::begin_pass() {
  earlier_questions_ = std::exchange(questions_, {});
  located_table_ = scored_table_ = guessed_table_ = std::nullopt;
}

const MatrixForm& SplitServer::form_at(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  return forms_[index];
}

const std::byte* SplitServer::copy_of(const Question& question) {
  const std::scoped_lock lock(mutex_);
  const auto found = copies_.find(question.matrix);
  return found != copies_.end() ? found->second : nullptr;
}

Balance& SplitServer::balance_for(const Question& question) {
  return balances_[{question.form, question.pairs, question.topic == Topic::kExperts}];
}

const MatrixForm& SplitServer::begin_on_host(const Question& question) {
  const MatrixForm& form = form_at(question.form);
  host_.begin(form, static_cast<DType>(question.dtype), question.pairs, question.pairs_per_input,
              &mailbox_.inputs[0], &mailbox_.outputs[0]);
  return form;
}

void SplitServer::answer(const Question& question) {
  // The GPU asks only once it has finished with all earlier answers.
  if (!questions_.empty() && begins_alike(question, questions_.front())) {
    if (cache_ != nullptr) cache_->promote();
    begin_pass();
  }
  questions_.push_back(question);
  if (question.topic == Topic::kExperts) return answer_for_experts(question);
  if (question.topic == Topic::kNeurons) return answer_for_neurons(question);
  if (question.topic == Topic::kRows) return answer_with_rows(question);
  if (const std::byte* copy = copy_of(question)) {
    mailbox_.order.matrices[0] = copy;
    mailbox_.order.rows[0] = static_cast<U32>(form_at(question.form).rows());
    return send_order({});
  }
  Balance& balance = balance_for(question);
  send_order({&balance, divide_matrix(question, balance, mailbox_.order)});
  compute_on_host(&balance);
}

void SplitServer::answer_with_rows(const Question& question) {
  const MatrixForm& form = form_at(question.form);
  const std::size_t bytes = output_bytes(question, form);
  send_order({});
  for (std::size_t pair = 0; pair < question.pairs; ++pair) {
    const long long row = mailbox_.choices[pair];
    if (row < 0 || std::cmp_greater_equal(row, form.rows())) {
      throw Error("an embedding table of " + std::to_string(form.rows()) + " rows has no row " +
                  std::to_string(row));
    }
    std::memcpy(&mailbox_.outputs[pair * bytes],
                static_cast<const std::byte*>(question.matrix) + row * bytes, bytes);
  }
}

std::size_t SplitServer::divide_matrix(const Question& question, const Balance& balance,
                                       element::Order& order) {
  const MatrixForm& form = begin_on_host(question);
  const auto* matrix = static_cast<const std::byte*>(question.matrix);
  const std::size_t step = rows_per_share(form);
  order.matrices[0] = gpu_.reach(matrix, form.bytes());
  const bool is_pinned = order.matrices[0] != nullptr;
  const std::size_t rows = is_pinned ? balance.for_gpu(form.rows() / step) * step : 0;
  order.rows[0] = static_cast<U32>(rows);
  std::vector<std::size_t> pairs(question.pairs);
  std::iota(pairs.begin(), pairs.end(), 0);
  host_.add(matrix, rows, pairs);
  return rows * form.bytes() / form.rows();
}

std::size_t SplitServer::divide_experts(const Question& question, const Balance* balance,
                                        double link_busy_seconds, element::Order& order) {
  const MatrixForm& form = begin_on_host(question);
  // A token has so few experts that whole ones would leave one side waiting for the other.
  const std::size_t step = rows_per_share(form);
  const std::size_t shares = ceil_div(form.rows(), step);
  std::size_t for_link = 0;
  if (balance != nullptr) {
    const double owed = link_busy_seconds / balance->link_seconds(ceil_div(form.bytes(), shares));
    for_link = balance->for_gpu(experts_in_ram() * shares, owed);
  }

  std::size_t link_rows = 0;
  std::fill_n(&order.matrices[0], question.pairs, nullptr);
  std::fill_n(&order.rows[0], question.pairs, 0);
  // The cores have fetched the first ones.
  for (const Located& expert : std::views::reverse(located_)) {
    const std::byte* matrix = matrix_of(question, expert);
    std::size_t rows = form.rows();
    if (expert.tier == Tier::kRam) {
      // The link would carry a matrix again for each of its pairs.
      const bool suits = for_link > 0 && pairs_of(expert).size() == 1;
      matrix = suits ? gpu_.reach(matrix, form.bytes()) : nullptr;
      const std::size_t taken = matrix != nullptr ? std::min(for_link, shares) : 0;
      for_link -= taken;
      rows = std::min(rows, taken * step);
      link_rows += rows;
    }
    for (const std::size_t pair : pairs_of(expert)) {
      order.matrices[pair] = matrix;
      order.rows[pair] = static_cast<U32>(rows);
    }
  }
  for (const Located& expert : located_) {
    if (expert.tier == Tier::kRam) add_to_host(question, expert, order.rows[pairs_of(expert)[0]]);
  }
  return link_rows * form.bytes() / form.rows();
}

bool SplitServer::begins_a_layer(const Question& question) const {
  return question.part == 0 || located_table_ != question.table;
}

std::size_t SplitServer::experts_in_ram() const {
  return static_cast<std::size_t>(std::ranges::count(located_, Tier::kRam, &Located::tier));
}

void SplitServer::answer_for_experts(const Question& question) {
  const bool begins = begins_a_layer(question);
  if (begins) locate_experts(question);
  Located* carried = begins ? locate_carried(question) : nullptr;
  const bool awaits_disk = begins && located_.size() < wanted_experts_;
  Balance* balance = experts_in_ram() > 0 && !awaits_disk ? &balance_for(question) : nullptr;
  const Table& table = tables_[question.table];
  const bool guesses =
      table.next_router != nullptr && makes_a_guess(question, form_at(question.form));
  mailbox_.order.router = guesses ? table.next_router : nullptr;
  if (begins) scored_table_ = guesses ? std::optional(table.next) : std::nullopt;
  const double busy_seconds = carried != nullptr ? carrier_.seconds_left() : 0;
  const Job on_link{balance, divide_experts(question, balance, busy_seconds, mailbox_.order)};
  if (carried == nullptr) send_order(on_link);
  for (const std::size_t pair : pairs_.back()) {
    const std::size_t bytes = output_bytes(question, form_at(question.form));
    std::memset(&mailbox_.outputs[pair * bytes], 0, bytes);
  }
  carried != nullptr ? compute_while_carrying(question, *carried, on_link)
                     : compute_on_host(balance);
  if (begins) read_ahead(question);
  if (awaits_disk) compute_arrivals(question);
}

void SplitServer::locate_experts(const Question& question) {
  const Table& table = tables_.at(question.table);
  pairs_.resize(table.records + 1);
  for (auto& each : pairs_) each.clear();
  std::vector<std::int32_t> uses(table.records);
  wanted_experts_ = 0;
  for (std::size_t pair = 0; pair < question.pairs; ++pair) {
    const long long choice = mailbox_.choices[pair];
    if (choice < 0) throw Error("the router chose expert " + std::to_string(choice));
    const std::size_t expert = std::min<std::size_t>(choice, table.records);
    pairs_[expert].push_back(pair);
    if (expert < table.records && uses[expert]++ == 0) ++wanted_experts_;
  }
  RecordCache::Request request = table.request;
  request.uses = uses;
  request.tokens = question.pairs / question.pairs_per_input;
  carrier_.deliver();
  located_ = cache_->locate(std::move(request));
  located_table_ = question.table;
  if (std::exchange(guessed_table_, std::nullopt) != question.table) return;
  guesses_.judge({&mailbox_.choices[0], question.pairs});
  std::ranges::sort(located_, {}, [this](const Located& expert) {
    return std::pair(std::ranges::find(guesses_.all(), expert.record), expert.record);
  });
}

// If a chosen expert is about to reach the GPU, it counts as there.
Located* SplitServer::locate_carried(const Question& question) {
  const RecordCache::Vacancy* vacancy = carrier_.expected();
  if (vacancy == nullptr || vacancy->table != tables_[question.table].request.table) return nullptr;
  const auto found = std::ranges::find(located_, vacancy->record, &Located::record);
  if (found == located_.end() || found->tier == Tier::kGpu) return nullptr;
  *found = {vacancy->record, vacancy->slot, Tier::kGpu};
  return &*found;
}

// The GPU loses nothing by a late order, since the link is busy until then.
void SplitServer::compute_while_carrying(const Question& question, Located& expert, Job on_link) {
  bool is_ordered = false;
  const auto order_if_due = [&] {
    if (is_ordered) return true;
    const bool has_arrived = carrier_.deliver();
    if (!has_arrived) {
      if (carrier_.expected() != nullptr) return false;
      expert = {expert.record, nullptr, Tier::kRam};
      const std::byte* at_home =
          gpu_.reach(matrix_of(question, expert), form_at(question.form).bytes());
      for (const std::size_t pair : pairs_of(expert)) mailbox_.order.matrices[pair] = at_home;
    }
    send_order(on_link);
    carrier_.note_wait(has_arrived);
    is_ordered = true;
    return true;
  };
  compute_on_host(on_link.balance, order_if_due);
  for (Spin spin; !order_if_due();) spin.pause();
}

std::vector<Located> SplitServer::await_arrivals(const Table& table) {
  const double start = now_seconds();
  std::vector<Located> arrived = cache_->await_reads();
  if (!arrived.empty()) {
    processors_.recorder().add_stall(StallCause::kDiskRead, false, table.request.name, start,
                                     now_seconds());
  }
  return arrived;
}

void SplitServer::compute_arrivals(const Question& question) {
  while (true) {
    const std::vector<Located> arrived = await_arrivals(tables_[question.table]);
    if (arrived.empty()) return;
    read_ahead(question);
    for (const Located& expert : arrived) add_to_host(question, located_.emplace_back(expert), 0);
    compute_on_host(nullptr);
  }
}

void SplitServer::add_to_host(const Question& question, const Located& expert,
                              std::size_t first_row) {
  host_.add(matrix_of(question, expert), first_row, pairs_of(expert));
}

const std::byte* SplitServer::matrix_of(const Question& question, const Located& expert) const {
  const Table& table = tables_[question.table];
  return expert.slot != nullptr ? expert.slot + table.offsets_in_slot[question.part]
                                : (*table.request.homes)[question.part].of(expert.record);
}

std::span<const std::size_t> SplitServer::pairs_of(const Located& expert) const {
  return pairs_[expert.record];
}

void SplitServer::send_order(Job on_link) {
  const double seconds = 1e-9 * mailbox_.gpu_nanoseconds;
  std::atomic_ref(mailbox_.ordered).store(asked_, std::memory_order_release);
  const Job earlier = std::exchange(on_link_, on_link);
  if (earlier.balance == nullptr) return;
  earlier.balance->note_link(earlier.bytes, seconds);
  if (earlier.bytes > 0) processors_.recorder().add_work(Lane::kToDevice, earlier.bytes, seconds);
}

void SplitServer::compute_on_host(Balance* balance, const std::function<void()>& meanwhile) {
  const double start = now_seconds();
  const std::size_t bytes = host_.compute(meanwhile);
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
    send_order({});
  }
  std::memset(&mailbox_.outputs[0], 0,
              question.pairs * output_bytes(question, form_at(question.form)));
}

}  // namespace overspill
