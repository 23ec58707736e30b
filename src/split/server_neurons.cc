// A pack's layers in SplitServer. Each side computes the neurons that it holds, and the host also
// those that it reads from disk.

#include <algorithm>

#include "overspill/error.h"
#include "records/neurons.h"
#include "split/server.h"

namespace overspill {

using element::U32;

bool SplitServer::has_room(const PackedNeurons& pack, std::size_t neurons, std::size_t tokens) {
  return tokens > 0 && tokens <= kMostSplitTokens && neurons <= element::kMostListedNeurons &&
         std::max(count_operands(pack, neurons, tokens) * sizeof(float),
                  tokens * pack.width * sizeof(double)) <= element::kMailboxValueBytes;
}

void SplitServer::queue_neurons(Stream stream, std::size_t table, std::size_t tokens,
                                float* operands, double* totals) {
  const PackedNeurons& pack = *tables_[table].pack;
  const std::size_t neurons = tables_[table].records;
  const MatrixForm form(pack.dtype, neurons, pack.width);
  Question question = question_for(Topic::kNeurons, {.form = form, .pairs = tokens});
  question.table = static_cast<U32>(table);
  const auto bytes = static_cast<U32>(count_operands(pack, neurons, tokens) * sizeof(float));
  gpu_.ask(stream, {&mailbox_, desk_.get(), question, operands, bytes, nullptr});
  NeuronArgs args = args_for(pack, neurons, pass_over(operands, pack, neurons, tokens, totals));
  args.listed = &mailbox_.neurons[0];
  args.listed_count = &desk_->order.rows[0];
  gpu_.apply_neurons(stream, pack.dtype, args);
  collect_whole(stream, totals + tokens * pack.width, tokens, pack.width * sizeof(double));
}

void SplitServer::answer_for_neurons(const Question& question) {
  const Table& table = tables_.at(question.table);
  if (table.pack == nullptr) throw Error("a pack went out of date in the middle of a token");
  const NeuronPass pass = pass_over(reinterpret_cast<float*>(&mailbox_.inputs[0]), *table.pack,
                                    table.records, question.pairs, &mailbox_.outputs[0]);
  std::vector<std::int32_t> uses(table.records);
  for (std::size_t token = 0; token < pass.tokens; ++token) {
    const float* scores = pass.scores + token * table.records;
    // A NaN counts as firing, so that it is passed on.
    for (std::size_t i = 0; i < uses.size(); ++i) uses[i] += scores[i] <= 0 ? 0 : 1;
  }
  RecordCache::Request request = table.request;
  request.uses = uses;
  request.tokens = pass.tokens;
  std::vector<RecordCache::Located> found = cache_->locate(std::move(request));

  U32 on_gpu = 0;
  for (const auto& [record, slot, tier] : found) {
    if (tier == Tier::kGpu) mailbox_.neurons[on_gpu++] = {slot, record};
  }
  mailbox_.order.rows[0] = on_gpu;
  send_order({});

  neurons_.begin(table.pack->dtype, args_for(*table.pack, table.records, pass));
  do {
    std::vector<element::Neuron> in_ram;
    for (const auto& [record, slot, tier] : found) {
      if (tier == Tier::kRam) in_ram.push_back({slot, record});
    }
    if (in_ram.empty()) continue;
    const double start = now_seconds();
    neurons_.add(in_ram);
    processors_.recorder().add_work(Lane::kHostProducts, in_ram.size() * table.pack->wanted_bytes(),
                                    now_seconds() - start);
  } while (!(found = await_arrivals(table)).empty());
  neurons_.finish();
}

}  // namespace overspill
