// How SplitServer keeps RAM busy while the GPU works on what it holds. A wrong guess costs nothing
// but that idle time.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "split/server.h"

namespace overspill {

void SplitServer::expect(std::span<const Question> coming) {
  const Question& next = coming.front();
  if (next.matrix != nullptr) {
    if (copy_of(next) != nullptr) return;
    element::Order unsent;
    divide_matrix(next, balance_for(next), unsent);
    fetch_until_asked();
  } else if (next.part == 0 && guessed_table_ == next.table) {
    expect_experts(coming);
  }
}

void SplitServer::expect_experts(std::span<const Question> coming) {
  const Question& first = coming.front();
  const RecordCache::Request& request = tables_[first.table].request;
  rank_guesses(first);
  std::erase_if(guesses_, [&](std::size_t each) { return cache_->is_on_gpu(request.table, each); });
  const std::size_t for_cores = guesses_.size() - balance_for(first).for_gpu(guesses_.size());
  for (const Question& question : coming) {
    if (question.matrix != nullptr || question.table != first.table) break;
    begin_on_host(question);
    for (const std::size_t expert : std::span(guesses_).first(for_cores)) {
      host_.add((*request.homes)[question.part].of(expert), 0, {});
    }
    fetch_until_asked();
  }
}

void SplitServer::rank_guesses(const Question& question) {
  std::vector<float> scores(tables_[question.table].experts);
  processors_.kernels().convert(DType::kFloat32, scores.data(), static_cast<DType>(question.dtype),
                                &mailbox_.scores[0], scores.size());
  std::ranges::replace_if(
      scores, [](float score) { return std::isnan(score); }, 0.0F);
  guesses_.resize(scores.size());
  std::iota(guesses_.begin(), guesses_.end(), 0);
  const std::size_t count = std::min<std::size_t>(question.pairs, scores.size());
  std::ranges::partial_sort(guesses_, guesses_.begin() + static_cast<std::ptrdiff_t>(count), {},
                            [&](std::size_t expert) { return -scores[expert]; });
  guesses_.resize(count);
}

void SplitServer::fetch_until_asked() {
  host_.fetch_while([this, answered = asked_] {
    return std::atomic_ref(mailbox_.asked).load(std::memory_order_relaxed) == answered;
  });
}

}  // namespace overspill
