// Reading only the rows and records that tokens use, and switching to and from that.

#include <algorithm>

#include "engine/engine_impl.h"
#include "kernels/products.h"
#include "overspill/error.h"
#include "records/experts.h"

namespace overspill {

struct RecordRequest {
  std::uint64_t number = 0;
  std::size_t table = 0;
  Stream stream = 0;
};

void Engine::Impl::stop_decoding() {
  const DecodingSwitch before = decoding;
  decoding.interrupt();
  if (!tiers.decodes()) return;
  try {
    arrange();
  } catch (...) {
    if (tiers.decodes()) decoding = before;
    throw;
  }
}

void Engine::Impl::consider_decoding(const Pass& pass) {
  if (pass.with_gradients) return stop_decoding();
  decoding.note_pass();
  if (tiers.decodes() || !tiers.may_decode() || !decoding.is_on()) return;
  // A weight that is leased could be written, behind its records' back.
  if (std::ranges::any_of(parameters, [this](const Parameter& each) {
        return each.trainable || tiers.store().leased(each.weight);
      })) {
    return decoding.interrupt();
  }
  window_is_short = true;
}

bool Engine::Impl::make_room_for_whole(Access access) {
  try {
    if (tiers.store().window_in_use()) {
      decoding.interrupt();
      window_is_short = true;
      throw BudgetError(
          "a weight that is read in parts cannot be changed while others are in use. Change it "
          "between passes, and drop any views of weights that you keep.");
    }
    stop_decoding();
    return true;
  } catch (const BudgetError&) {
    if (access != Access::kRead) throw;
    return false;
  }
}

bool Engine::reads_rows(ParameterId id) const {
  const auto turn = impl_->take_turn();
  return impl_->tiers.decodes() && impl_->tiers.store().streamed(impl_->owned(id).weight);
}

void Engine::read_rows(ParameterId id, std::size_t row_elements, std::span<const std::int64_t> rows,
                       void* to) {
  const auto turn = impl_->take_turn();
  Parameter& parameter = impl_->owned(id);
  impl_->note_forward_use(parameter);
  const std::size_t row_bytes = row_elements * size_of(parameter.dtype);
  std::vector<std::size_t> offsets;
  for (const std::int64_t row : rows) {
    if (row_bytes == 0 || static_cast<std::size_t>(row) >= parameter.bytes() / row_bytes) {
      throw Error(parameter.name + " has no row " + std::to_string(row));
    }
    offsets.push_back(static_cast<std::size_t>(row) * row_bytes);
  }
  impl_->note_activity();
  StallMeter meter(impl_->tiers.processors(), 0);
  impl_->tiers.store().gather(parameter.weight, offsets, row_bytes, Place::of(Address{to}));
  meter.charge(StallMeter::Reason::kLoad, parameter.name);
}

bool Engine::reads_records(std::size_t table) const {
  const auto turn = impl_->take_turn();
  return impl_->tiers.records().serves(table, impl_->parameters);
}

std::shared_ptr<RecordRequest> Engine::request_records(std::size_t table,
                                                       std::span<const std::int32_t> uses,
                                                       std::size_t tokens, Stream stream) {
  const auto turn = impl_->take_turn();
  Records& records = impl_->tiers.records();
  if (!records.serves(table, impl_->parameters)) return nullptr;
  records.begin(table, impl_->parameters, uses, tokens, stream);
  return {new RecordRequest{impl_->begin_request(), table, stream},
          [self = impl_](RecordRequest* done) {
            if (!self->in_forked_child()) self->end_request(done->number);
            delete done;
          }};
}

std::vector<Engine::Record> Engine::next_records(const RecordRequest& request) {
  const auto turn = impl_->take_turn();
  RecordCache& cache = impl_->tiers.records().cache();
  const RecordTable& table = impl_->tiers.records().table(request.table);
  if (!impl_->is_latest_request(request.number)) {
    throw Error("another request was made while the records of " + table.name + " were being read");
  }
  impl_->mark_compute(request.stream, "");
  const auto ready = cache.next();
  impl_->mark_compute(request.stream, table.name);
  impl_->note_activity();

  // The slots' memory goes back to an allocator of the engine's.
  const auto owner = std::make_shared<std::pair<std::shared_ptr<Impl>, std::shared_ptr<void>>>(
      impl_, cache.memory());
  std::vector<Record> records;
  for (const RecordCache::Ready& each : ready) {
    Record& record = records.emplace_back(Record{each.record, {}});
    for (std::byte* part : impl_->tiers.records().parts_of(each))
      record.parts.emplace_back(owner, part);
  }
  return records;
}

bool Engine::apply_experts(std::size_t table, const ExpertPass& pass, Stream stream) {
  const ExpertLoop loop(impl_->tiers.processors(), pass,
                        impl_->tiers.records().table(table).records);
  const auto request = request_records(table, loop.uses(), pass.tokens, stream);
  if (!request) return false;
  for (auto ready = next_records(*request); !ready.empty(); ready = next_records(*request)) {
    std::vector<Expert> experts;
    for (auto& r : ready) experts.push_back({r.index, std::move(r.parts)});
    loop.run(std::move(experts));
  }
  return true;
}

bool Engine::apply_neurons(std::size_t table, std::span<const std::int32_t> uses,
                           const NeuronPass& pass, Stream stream) {
  const auto turn = impl_->take_turn();
  Records& records = impl_->tiers.records();
  const RecordTable& layer = records.table(table);
  if (!layer.pack) throw Error(layer.name + " has no pack");
  if (!records.serves(table, impl_->parameters)) return false;
  NeuronArgs args{pass.inputs,
                  pass.scores,
                  pass.first_bias,
                  pass.up_bias,
                  pass.outputs,
                  static_cast<element::U32>(pass.tokens),
                  static_cast<element::U32>(layer.pack->width),
                  static_cast<element::U32>(layer.records),
                  layer.pack->predicted,
                  layer.pack->gated,
                  0,
                  {},
                  {}};
  const DType dtype = layer.pack->dtype;
  records.begin(table, impl_->parameters, uses, pass.tokens, stream);
  while (true) {
    impl_->mark_compute(stream, "");
    const auto ready = records.cache().next();
    impl_->mark_compute(stream, layer.name);
    if (ready.empty()) break;
    for (std::size_t first = 0; first < ready.size(); first += args.count) {
      args.count = std::min<element::U32>(element::kMostNeurons, ready.size() - first);
      for (std::size_t i = 0; i < args.count; ++i) {
        args.neurons[i] = static_cast<element::U32>(ready[first + i].record);
        args.records[i] = ready[first + i].slot;
      }
      impl_->tiers.processors().apply_neurons(stream, dtype, args);
    }
  }
  impl_->note_activity();
  return true;
}

void Engine::multiply(const MatrixProducts& products) {
  const auto turn = impl_->take_turn();
  Processors& processors = impl_->tiers.processors();
  overspill::multiply(processors.kernels(), processors.workers(), products);
}

}  // namespace overspill
