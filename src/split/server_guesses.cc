// How SplitServer keeps RAM, the link and the disk busy while the GPU works on what it holds. A
// wrong guess changes no result.

#include <algorithm>
#include <iterator>

#include "split/server.h"

namespace overspill {

void SplitServer::expect(std::span<const Question> coming) {
  const Question& next = coming.front();
  if (next.topic == Topic::kMatrix && copy_of(next) == nullptr) {
    element::Order unsent;
    divide_matrix(next, balance_for(next), unsent);
    fetch_until_asked();
  } else if (next.topic == Topic::kExperts && next.part == 0 && scored_table_ == next.table &&
             tables_[next.table].request.homes) {
    expect_experts(coming);
  }
}

void SplitServer::expect_experts(std::span<const Question> coming) {
  const Question& first = coming.front();
  const RecordCache::Request& request = tables_[first.table].request;
  const Balance& balance = balance_for(first);
  make_guesses(first.table, first);
  std::vector<std::size_t> in_ram = away(request, guesses_.all(), Tier::kGpu);
  // A whole expert must not be more than the link's share.
  if (static_cast<double>(in_ram.size()) * balance.link_share() >= 1) {
    const auto safe = away(request, guesses_.safe(), Tier::kGpu);
    if (const auto taken = carrier_.start(*cache_, request, safe, balance))
      std::erase(in_ram, *taken);
  }
  in_ram.resize(in_ram.size() - balance.for_gpu(in_ram.size()));
  for (const Question& question : coming) {
    if (question.topic != Topic::kExperts || question.table != first.table) break;
    begin_on_host(question);
    for (const std::size_t expert : in_ram) {
      host_.add((*request.homes)[question.part].of(expert), 0, {});
    }
    fetch_until_asked();
  }
}

void SplitServer::make_guesses(std::size_t table, const Question& question) {
  std::vector<float> scores(tables_[table].records);
  processors_.kernels().convert(DType::kFloat32, scores.data(), static_cast<DType>(question.dtype),
                                &mailbox_.scores[0], scores.size());
  guesses_.make(scores, question.pairs);
  guessed_table_ = table;
}

std::vector<std::size_t> SplitServer::away(const RecordCache::Request& request,
                                           std::span<const std::size_t> experts, Tier tier) const {
  std::vector<std::size_t> found;
  std::ranges::copy_if(experts, std::back_inserter(found), [&](std::size_t each) {
    return cache_->shelf_of(request.table, each) > tier;
  });
  return found;
}

void SplitServer::fetch_until_asked() {
  host_.fetch_while([this, answered = asked_] {
    return std::atomic_ref(mailbox_.asked).load(std::memory_order_relaxed) == answered;
  });
}

// One expert lasts the disk until the next layer's are known.
void SplitServer::read_ahead(const Question& question) {
  if (!scored_table_ || tables_[*scored_table_].request.homes) return;
  const std::size_t table = *scored_table_;
  if (guessed_table_ != table) {
    for (Spin spin; std::atomic_ref(mailbox_.collecting) != asked_;) {
      if (!spin.pause()) return;
    }
    make_guesses(table, question);
  }
  const RecordCache::Request& request = tables_[table].request;
  if (const auto on_disk = away(request, guesses_.safe(), Tier::kRam); !on_disk.empty()) {
    cache_->read_ahead(request, on_disk.front());
  }
}

}  // namespace overspill
