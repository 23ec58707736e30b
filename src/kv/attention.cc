#include "kv/attention.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "kernels/attention.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// A few queries are each divided into so many tasks that all cores have some.
constexpr std::size_t kAmpleTasks = 64;
constexpr std::size_t kLeastPagesPerTask = 8;
// A query's running sums are large, so more than this many are taken in turns.
constexpr std::size_t kMostQueriesAtOnce = 512;
constexpr std::size_t kLeastSharedProducts = std::size_t{1} << 20;

class PageAttention {
 public:
  PageAttention(KvSequences& sequences, const CachedAttention& attention, const std::byte* queries,
                std::byte* results)
      : sequences_(sequences),
        attention_(attention),
        shape_(attention.shape),
        kernels_(sequences.pages().processors().kernels()),
        inputs_(queries),
        results_(results) {}

  void run(std::span<const TokenSpan> spans) {
    for (const TokenSpan& span : spans) list(span);
    const std::size_t stretches = ceil_div(kAmpleTasks, queries_.size());
    for (std::size_t i = 0; i < queries_.size(); ++i) {
      Query& query = queries_[i];
      const std::size_t pages = query.end_sheet - query.first_sheet;
      query.first_task = tasks_.size();
      query.tasks = std::min(stretches, ceil_div(pages, kLeastPagesPerTask));
      tasks_.insert(tasks_.end(), query.tasks, i);
    }
    // Each task fills its own, on its own core.
    const auto states = std::make_unique_for_overwrite<float[]>(  // NOLINT(*-c-arrays)
        tasks_.size() * shape_.state_floats());
    states_ = states.get();
    std::vector<std::size_t> due;
    const auto visit = [&](std::size_t first, std::span<const std::byte* const> sheets) {
      due.clear();
      for (std::size_t task = 0; task < tasks_.size(); ++task) {
        const Query& query = queries_[tasks_[task]];
        if (query.first_sheet < first + sheets.size() && first < query.end_sheet) {
          due.push_back(task);
        }
      }
      share(due.size(), [&](std::size_t i) { advance(due[i], first, sheets); });
    };
    sequences_.pages().sweep(attention_.layer, pages_, visit);
    share(queries_.size(), [&](std::size_t i) { finish(queries_[i]); });
  }

 private:
  struct Query {
    std::size_t row;
    std::size_t first_token;
    std::size_t end_token;
    std::size_t first_sheet;  // In `pages_`.
    std::size_t end_sheet;
    std::size_t first_task = 0;
    std::size_t tasks = 0;  // They take its pages in turn.
  };

  [[nodiscard]] std::size_t first_seen_by(std::size_t token) const {
    return attention_.window == 0 ? 0 : saturating_sub(token + 1, attention_.window);
  }

  void list(const TokenSpan& span) {
    const std::size_t start = first_seen_by(span.first);
    const std::size_t base = pages_.size() - start / kTokensPerPage;
    for (std::size_t i = 0; i < span.count; ++i) {
      const std::size_t token = span.first + i;
      const std::size_t first = first_seen_by(token);
      queries_.push_back({span.row + i, first, token + 1, base + first / kTokensPerPage,
                          base + token / kTokensPerPage + 1});
      products_ += (token + 1 - first) * shape_.heads * shape_.width;
    }
    const auto own = sequences_.pages_of(span.sequence, start, span.first + span.count);
    pages_.insert(pages_.end(), own.begin(), own.end());
  }

  void share(std::size_t count, const std::function<void(std::size_t)>& body) {
    if (products_ >= kLeastSharedProducts) {
      return sequences_.pages().processors().workers().parallel_for(count, body);
    }
    for (std::size_t i = 0; i < count; ++i) body(i);
  }

  [[nodiscard]] float* state_of(std::size_t task) const {
    return states_ + task * shape_.state_floats();
  }

  void advance(std::size_t task, std::size_t first, std::span<const std::byte* const> sheets) {
    const Query& query = queries_[tasks_[task]];
    float* state = state_of(task);
    if (first <= query.first_sheet) {
      std::fill_n(state, shape_.state_floats(), 0.0F);
      std::fill_n(state, shape_.lanes(), element::kUnseen);
    }
    const std::size_t width = shape_.heads * shape_.width;
    std::vector<float> floats(width + (kTokensPerPage + 1) * shape_.lanes());
    kernels_.convert(DType::kFloat32, floats.data(), attention_.dtype,
                     inputs_ + query.row * width * size_of(attention_.dtype), width);
    for (float& value : std::span(floats).first(width)) value *= attention_.scale;

    const std::size_t row_bytes = shape_.row_elements() * size_of(attention_.dtype);
    const std::size_t end = std::min(query.end_sheet, first + sheets.size());
    std::size_t sheet = query.first_sheet + (task - query.first_task);
    sheet += round_up(saturating_sub(first, sheet), query.tasks);
    for (; sheet < end; sheet += query.tasks) {
      const std::size_t start = round_down(query.first_token, kTokensPerPage) +
                                (sheet - query.first_sheet) * kTokensPerPage;
      const std::size_t skipped = saturating_sub(query.first_token, start);
      const std::size_t count = std::min(kTokensPerPage, query.end_token - start) - skipped;
      const std::size_t next = sheet + query.tasks < end ? sheet + query.tasks : sheet;
      kernels_.attend(attention_.dtype,
                      {shape_, floats.data(), sheets[sheet - first] + skipped * row_bytes, count,
                       sheets[next - first], state, &floats[width]});
    }
  }

  // Joins the tasks' sums in the first one's.
  void finish(const Query& query) {
    const std::size_t lanes = shape_.lanes();
    const std::size_t width = shape_.value_width;
    float* joined = state_of(query.first_task) + 2 * lanes;
    for (std::size_t head = 0; head < shape_.heads; ++head) {
      const float sink = attention_.sinks.empty() ? element::kUnseen : attention_.sinks[head];
      float largest = sink;
      for (std::size_t i = 0; i < query.tasks; ++i) {
        largest = std::max(largest, state_of(query.first_task + i)[head]);
      }
      float sum = std::exp(sink - largest);
      for (std::size_t i = 0; i < query.tasks; ++i) {
        float* state = state_of(query.first_task + i);
        state[head] = std::exp(state[head] - largest);
        sum += state[head] * state[lanes + head];
      }
      float* to = joined + head * width;
      const float own_share = state_of(query.first_task)[head] / sum;
      for (std::size_t k = 0; k < width; ++k) to[k] *= own_share;
      for (std::size_t i = 1; i < query.tasks; ++i) {
        const float* state = state_of(query.first_task + i);
        const float* from = state + 2 * lanes + head * width;
        kernels_.add_scaled(DType::kFloat32, from, state[head] / sum, to, width, from);
      }
    }
    const std::size_t elements = shape_.heads * width;
    kernels_.convert(attention_.dtype, results_ + query.row * elements * size_of(attention_.dtype),
                     DType::kFloat32, joined, elements);
  }

  KvSequences& sequences_;
  const CachedAttention& attention_;
  AttentionShape shape_;
  const CpuKernels& kernels_;
  const std::byte* inputs_;
  std::byte* results_;
  std::vector<Query> queries_;
  std::vector<std::size_t> tasks_;  // Each one's query.
  std::vector<KvPageId> pages_;
  float* states_ = nullptr;
  std::size_t products_ = 0;
};

}  // namespace

void attend_to_pages(KvSequences& sequences, const CachedAttention& attention,
                     std::span<const TokenSpan> spans, const std::byte* queries,
                     std::byte* results) {
  const AttentionShape& shape = attention.shape;
  const std::size_t row_bytes = shape.row_elements() * size_of(attention.dtype);
  if (row_bytes != sequences.pages().row_bytes(attention.layer) ||
      shape.heads % shape.key_heads != 0 ||
      (!attention.sinks.empty() && attention.sinks.size() != shape.heads)) {
    throw Error("these heads do not fit layer " + std::to_string(attention.layer) +
                " of the KV cache");
  }
  while (!spans.empty()) {
    std::size_t taken = 0;
    std::size_t count = 0;
    while (taken < spans.size() && count < kMostQueriesAtOnce) count += spans[taken++].count;
    if (count > 0) PageAttention(sequences, attention, queries, results).run(spans.first(taken));
    spans = spans.subspan(taken);
  }
}

}  // namespace overspill
