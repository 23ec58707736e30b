// The side of SplitServer that its caller's thread runs.

#include "split/server.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "overspill/error.h"

namespace overspill {
namespace {

using element::U32;

std::shared_ptr<element::Desk> open_desk(Gpu& gpu, element::Mailbox& mailbox) {
  std::byte* data = gpu.allocate(sizeof(element::Desk));
  if (data == nullptr) throw BudgetError("the GPU's memory has run out");
  std::shared_ptr<element::Desk> desk(reinterpret_cast<element::Desk*>(data),
                                      [&gpu, data](element::Desk*) { gpu.free(data); });
  std::memset(&mailbox, 0, sizeof(mailbox));
  Waiter zeroing;
  gpu.copy(Direction::kToGpu, data, reinterpret_cast<std::byte*>(&mailbox), sizeof(element::Desk),
           zeroing.add());
  zeroing.wait();
  return desk;
}

}  // namespace

SplitServer::SplitServer(Processors& processors)
    : processors_(processors),
      gpu_(*processors.gpu()),
      mailbox_(gpu_.mailbox()),
      desk_(open_desk(gpu_, mailbox_)),
      crew_(std::max<std::size_t>(processors.workers().size(), 1)),
      host_(processors.kernels(), crew_),
      neurons_(processors.kernels(), crew_),
      carrier_(processors, crew_) {}

bool SplitServer::has_room(const MatrixForm& form, std::size_t pairs, DType dtype) {
  return pairs > 0 && pairs <= element::kMostSplitPairs &&
         pairs * std::max(form.rows(), form.columns()) * size_of(dtype) <=
             element::kMailboxValueBytes;
}

void SplitServer::open(RecordCache* cache, std::vector<Table> tables) {
  cache_ = cache;
  tables_ = std::move(tables);
  has_error_ = false;
  timeouts_at_opening_ = timeouts();
  asked_ = std::atomic_ref(mailbox_.asked);
  is_open_ = is_serving_ = true;
  thread_.submit([this] {
    serve();
    is_serving_ = false;
  });
}

void SplitServer::use_copies(Copies copies) {
  // The server takes `mutex_`, and a launch may be waiting for the server.
  const std::scoped_lock between_products(launching_);
  const std::scoped_lock lock(mutex_);
  copies_ = std::move(copies);
}

void SplitServer::close(std::optional<Stream> stream) {
  const std::exception_ptr of_gpu =
      stream ? capture_error([&] { gpu_.synchronize(*stream); }) : nullptr;
  is_open_ = false;
  for (Spin spin; is_serving_;) spin.pause_or_sleep();
  carrier_.finish();
  if (cache_ != nullptr) {
    cache_->await_read_ahead();
    cache_->promote();
  }
  tables_.clear();
  const std::exception_ptr of_waits = capture_error([this] { check_waits(timeouts_at_opening_); });
  for (const std::exception_ptr& error : {std::exchange(error_, nullptr), of_gpu, of_waits}) {
    if (error) std::rethrow_exception(error);
  }
}

bool SplitServer::has_failed() const {
  return has_error_ || std::atomic_ref(mailbox_.gave_up) != 0;
}

void SplitServer::check(Stream stream, std::size_t earlier_timeouts) {
  gpu_.synchronize(stream);
  check_waits(earlier_timeouts);
}

std::size_t SplitServer::timeouts() {
  const std::scoped_lock lock(mutex_);
  return timeouts_;
}

void SplitServer::check_waits(std::size_t earlier_timeouts) {
  const std::scoped_lock lock(mutex_);
  timeouts_ += std::atomic_ref(mailbox_.gave_up).exchange(0);
  if (timeouts_ == earlier_timeouts) return;
  throw Error(
      "the GPU waited a minute for the host's part of a token, and gave up. The process was "
      "suspended, the disk has stopped answering, or weights were moved inside a layer.");
}

// More tokens read so much that fetching ahead would gain little.
bool SplitServer::makes_a_guess(const Question& question, const MatrixForm& form) const {
  const auto& router = tables_[question.table].router_form;
  return router && router->columns() == form.columns() && question.part == 0 &&
         question.pairs == question.pairs_per_input;
}

SplitServer::Question SplitServer::question_for(Topic topic, const SplitProduct& product) {
  const std::scoped_lock lock(mutex_);
  const auto index = std::ranges::find(forms_, product.form) - forms_.begin();
  if (std::cmp_equal(index, forms_.size())) forms_.push_back(product.form);
  return {nullptr,
          topic,
          0,
          0,
          static_cast<U32>(index),
          static_cast<U32>(product.dtype),
          static_cast<U32>(product.pairs),
          static_cast<U32>(product.pairs_per_input)};
}

void SplitServer::queue(Stream stream, const SplitProduct& product,
                        const std::byte* matrix_in_ram) {
  Question question = question_for(Topic::kMatrix, product);
  question.matrix = matrix_in_ram;
  const std::scoped_lock lock(launching_);
  ask(stream, product, question);
  gpu_.multiply_dense(stream,
                      {product.form, nullptr, &desk_->order.rows[0], product.pairs, product.inputs,
                       product.outputs, product.dtype, &desk_->order.matrices[0]});
  collect(stream, product);
}

void SplitServer::queue(Stream stream, const SplitProduct& product, std::size_t table,
                        std::size_t part) {
  Question question = question_for(Topic::kExperts, product);
  question.table = static_cast<U32>(table);
  question.part = static_cast<U32>(part);
  ask(stream, product, question);
  if (const auto& router = tables_[table].router_form;
      router && makes_a_guess(question, product.form)) {
    gpu_.multiply_pairs(stream, {*router, &desk_->order.router, 0, 1, 1, product.inputs,
                                 &mailbox_.scores[0], product.dtype});
  }
  gpu_.multiply_pairs(
      stream, {product.form, &desk_->order.matrices[0], 0, product.pairs, product.pairs_per_input,
               product.inputs, product.outputs, product.dtype, &desk_->order.rows[0]});
  collect(stream, product);
}

void SplitServer::queue_lookup(Stream stream, const MatrixForm& form,
                               const std::byte* matrix_in_ram, const std::int64_t* rows,
                               std::size_t count, void* outputs) {
  Question question = question_for(Topic::kRows, {.form = form, .pairs = count});
  question.matrix = matrix_in_ram;
  gpu_.ask(stream, {&mailbox_, desk_.get(), question, nullptr, 0,
                    reinterpret_cast<const long long*>(rows)});
  collect_whole(stream, outputs, count, form.bytes() / form.rows());
}

void SplitServer::collect_whole(Stream stream, void* outputs, std::size_t count,
                                std::size_t bytes_of_each) {
  // With values of no size, the order does not matter.
  gpu_.collect(stream, {&mailbox_, desk_.get(), outputs, static_cast<U32>(count),
                        static_cast<U32>(bytes_of_each), 0, false});
}

void SplitServer::ask(Stream stream, const SplitProduct& product, const Question& question) {
  const std::size_t values = product.pairs / product.pairs_per_input * product.form.columns();
  gpu_.ask(stream, {&mailbox_, desk_.get(), question, product.inputs,
                    static_cast<U32>(values * size_of(product.dtype)),
                    reinterpret_cast<const long long*>(product.choices)});
}

void SplitServer::collect(Stream stream, const SplitProduct& product) {
  const auto value_bytes = static_cast<U32>(size_of(product.dtype));
  gpu_.collect(stream, {&mailbox_, desk_.get(), product.outputs, static_cast<U32>(product.pairs),
                        static_cast<U32>(product.form.rows()) * value_bytes, value_bytes,
                        product.choices != nullptr});
}

}  // namespace overspill
