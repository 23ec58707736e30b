#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "device/processors.h"
#include "kernels/mailbox.h"
#include "placement/balance.h"
#include "records/record_cache.h"
#include "records/tables.h"
#include "split/carrier.h"
#include "split/guesses.h"
#include "split/host_part.h"
#include "split/neuron_part.h"

namespace overspill {

// Vectors on the GPU, each times one matrix or times an expert's. They lie end to end.
struct SplitProduct {
  const MatrixForm& form;
  DType dtype = DType::kFloat32;  // Of the inputs and outputs.
  std::size_t pairs = 0;
  std::size_t pairs_per_input = 1;
  const void* inputs = nullptr;
  void* outputs = nullptr;
  // For experts: each pair's, on the GPU. Any number past the last expert gives zeros.
  const std::int64_t* choices = nullptr;
};

// Computes products whose weights are not all on the GPU. The GPU takes what it holds and what the
// link can bring in time, and the host's cores take the rest at once. Both give the same bits.
//
// A stream waits for the server's thread, so that thread never calls the GPU's driver, which could
// be waiting for the stream. It is used by one thread at a time.
class SplitServer {
 public:
  // A layer's experts or neurons. `request` has all but its uses.
  struct Table {
    RecordCache::Request request;
    std::size_t records = 0;
    std::vector<std::size_t> offsets_in_slot;  // Of each part.
    // If all routers have one form, the GPU guesses from this layer's input which experts the next
    // one will choose. That one's router is null unless it is on the GPU.
    std::optional<MatrixForm> router_form{};
    std::size_t next = 0;
    const std::byte* next_router = nullptr;
    const PackedNeurons* pack = nullptr;
  };

  // Throws Error if the GPU has no memory for it.
  explicit SplitServer(Processors& processors);
  SplitServer(const SplitServer&) = delete;
  SplitServer& operator=(const SplitServer&) = delete;
  ~SplitServer() = default;

  // Whether a product of this size can be queued.
  static bool has_room(const MatrixForm& form, std::size_t pairs, DType dtype);
  static bool has_room(const PackedNeurons& pack, std::size_t neurons, std::size_t tokens);

  // Starts to answer, for any number of passes. `cache` must be at rest, and may be null if there
  // are no tables.
  void open(RecordCache* cache, std::vector<Table> tables);
  // Matrices that are on the GPU too, by their address in RAM. Any thread may call it. Earlier ones
  // are in use until the work that is then queued has finished.
  using Copies = std::map<const void*, const std::byte*>;
  void use_copies(Copies copies);
  // These only launch kernels, so they can be captured. The kernels may run only while it is open.
  // An expert's first part must be asked for before its others.
  void queue(Stream stream, const SplitProduct& product, const std::byte* matrix_in_ram);
  void queue(Stream stream, const SplitProduct& product, std::size_t table, std::size_t part);
  // Copies `count` rows, whose numbers are on the GPU, to `outputs` there. They lie end to end.
  void queue_lookup(Stream stream, const MatrixForm& form, const std::byte* matrix_in_ram,
                    const std::int64_t* rows, std::size_t count, void* outputs);
  // `operands` are as in records/neurons.h. `totals` has two zeros for each output, of which the
  // GPU fills the first half and the host the second.
  void queue_neurons(Stream stream, std::size_t table, std::size_t tokens, float* operands,
                     double* totals);
  // Whether `close` would throw for a product that has been computed by now.
  [[nodiscard]] bool has_failed() const;
  // Waits for `stream`, unless the pass is known to be over, and stops answering. Throws if any
  // product since `open` is wrong.
  void close(std::optional<Stream> stream);
  // Waits for `stream`, and throws if any kernel has got no answer since `timeouts` gave
  // `earlier_timeouts`. It need not be open.
  void check(Stream stream, std::size_t earlier_timeouts);
  // How often the GPU was found to have given up. The finder may be another pass than the victim.
  std::size_t timeouts();

 private:
  using Question = element::Question;
  using Topic = element::Topic;
  // What one side was given to read from RAM.
  struct Job {
    Balance* balance = nullptr;
    std::size_t bytes = 0;
  };

  void check_waits(std::size_t earlier_timeouts);
  [[nodiscard]] bool makes_a_guess(const Question& question, const MatrixForm& form) const;
  Question question_for(Topic topic, const SplitProduct& product);
  void ask(Stream stream, const SplitProduct& product, const Question& question);
  void collect(Stream stream, const SplitProduct& product);
  // For outputs of which the GPU has made no part.
  void collect_whole(Stream stream, void* outputs, std::size_t count, std::size_t bytes_of_each);

  // ---- On the server's thread

  void serve();
  void begin_pass();
  void answer(const Question& question);
  void answer_with_rows(const Question& question);
  void answer_for_experts(const Question& question);
  void answer_for_neurons(const Question& question);
  void answer_with_zeros(const Question& question);
  // The cores start to fetch their part of these, until the next question comes. It may be another.
  void expect(std::span<const Question> coming);
  void expect_experts(std::span<const Question> coming);
  void make_guesses(std::size_t table, const Question& question);
  // Those of its table's that are further away than `tier`.
  [[nodiscard]] std::vector<std::size_t> away(const RecordCache::Request& request,
                                              std::span<const std::size_t> experts,
                                              Tier tier) const;
  void fetch_until_asked();
  void read_ahead(const Question& question);
  // These two fill `order`, give the rest to `host_`, and return the link's bytes. Without a
  // balance there are none.
  std::size_t divide_matrix(const Question& question, const Balance& balance,
                            element::Order& order);
  std::size_t divide_experts(const Question& question, const Balance* balance,
                             double link_busy_seconds, element::Order& order);
  const MatrixForm& begin_on_host(const Question& question);
  Balance& balance_for(const Question& question);
  [[nodiscard]] bool begins_a_layer(const Question& question) const;
  [[nodiscard]] std::size_t experts_in_ram() const;
  void locate_experts(const Question& question);
  RecordCache::Located* locate_carried(const Question& question);
  void compute_while_carrying(const Question& question, RecordCache::Located& expert, Job on_link);
  std::vector<RecordCache::Located> await_arrivals(const Table& table);
  void compute_arrivals(const Question& question);
  void add_to_host(const Question& question, const RecordCache::Located& expert,
                   std::size_t first_row);
  [[nodiscard]] const std::byte* matrix_of(const Question& question,
                                           const RecordCache::Located& expert) const;
  [[nodiscard]] std::span<const std::size_t> pairs_of(const RecordCache::Located& expert) const;
  void send_order(Job on_link);
  void compute_on_host(Balance* balance, const std::function<void()>& meanwhile = {});
  const MatrixForm& form_at(std::size_t index);
  const std::byte* copy_of(const Question& question);

  Processors& processors_;
  Gpu& gpu_;
  element::Mailbox& mailbox_;
  std::shared_ptr<element::Desk> desk_;

  std::mutex launching_;  // Held while a dense product's kernels are queued.
  std::mutex mutex_;
  Copies copies_;
  std::deque<MatrixForm> forms_;  // Captured kernels name them by index, so none is ever dropped.
  std::size_t timeouts_ = 0;

  RecordCache* cache_ = nullptr;
  std::vector<Table> tables_;
  std::atomic<bool> is_open_ = false;
  std::atomic<bool> is_serving_ = false;
  std::atomic<bool> has_error_ = false;
  std::exception_ptr error_;
  std::size_t timeouts_at_opening_ = 0;

  element::U32 asked_ = 0;
  std::vector<Question> questions_;  // Of this pass so far.
  std::vector<Question> earlier_questions_;
  // By form, pairs, and whether they are experts'.
  std::map<std::tuple<element::U32, element::U32, bool>, Balance> balances_;
  Job on_link_;
  std::optional<std::size_t> located_table_;
  std::vector<RecordCache::Located> located_;
  std::optional<std::size_t> scored_table_;  // Whose scores the GPU was told to make.
  std::optional<std::size_t> guessed_table_;
  Guesses guesses_;
  std::size_t wanted_experts_ = 0;
  std::vector<std::vector<std::size_t>> pairs_;  // By expert, and last those that have none.
  Crew crew_;
  HostPart host_;
  NeuronPart neurons_;
  Carrier carrier_;
  Workers thread_{"split", 1};
};

}  // namespace overspill
