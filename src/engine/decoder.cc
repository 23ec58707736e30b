#include "engine/decoder.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "engine/pool_core.h"
#include "kernels/encoded.h"
#include "overspill/error.h"
#include "records/experts.h"
#include "records/neurons.h"
#include "records/pack_reader.h"

namespace overspill {
namespace {

// About how many bytes cross the link in the time that the disk takes for one.
constexpr double kLinkOverDisk = 16;

}  // namespace

// One pass's request for a table's records. While it lives, no other thread moves weights or uses
// the cache. It holds no permit between calls.
class Decoder::Request {
 public:
  Request(Decoder& decoder, std::size_t table, Stream stream)
      : pool_(decoder.pool_),
        member_(decoder.member_),
        index_(table),
        table_(decoder.table_at(table)),
        reader_(decoder.pack_readers_[table]),
        stream_(stream),
        booking_(member_.values, Booking::kUse) {
    Permit permit(pool_.permits());
    // A split pass keeps others away already.
    is_within_split_ =
        table_.pack && member_.splits && !member_.splits_records && permit.has_request();
    if (!is_within_split_) permit.begin_request();
  }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() {
    // Reads that are still running must not outlive the model.
    if (is_unfinished_) capture_error([this] { pool_.tiers().records().forget(); });
    if (!is_within_split_) capture_error([this] { Permit(pool_.permits()).end_request(); });
  }

  // Returns false if the table is not served.
  bool start(std::span<const std::int32_t> uses, std::size_t tokens) {
    Permit permit(pool_.permits());
    Records& records = pool_.tiers().records();
    if (!records.serves(member_, table_)) return false;
    if (uses.size() != table_.records || tokens == 0) {
      throw Error("these records of " + table_.name + " cannot be read now");
    }
    records.forget_if_outdated(permit);
    if (!reader_)
      reader_ = stacks_ = records.read_stacks(member_, table_, pool_.processors().compute_tier());
    is_unfinished_ = true;
    RecordCache::Request request{table_.name, reader_, member_.first_table + index_,
                                 uses,        tokens,  table_.pack.has_value(),
                                 stream_,     nullptr, following(tokens)};
    RecordCache& cache = records.cache();
    permit.wait([&] { cache.begin(std::move(request)); });
    return true;
  }

  // Blocks until more are resident, and returns none after the last.
  std::vector<RecordCache::Ready> next() {
    Permit permit(pool_.permits());
    RecordCache& cache = pool_.tiers().records().cache();
    pool_.reporter().mark_compute(stream_, "");
    auto ready = permit.wait([&] { return cache.next(); });
    pool_.reporter().mark_compute(stream_, table_.name);
    pool_.reporter().note_activity(member_);
    is_unfinished_ = !ready.empty();
    return ready;
  }

  [[nodiscard]] std::vector<std::byte*> parts_of(const RecordCache::Ready& record) const {
    return stacks_ ? stacks_->parts_of(record) : std::vector{record.slot};
  }

 private:
  // A whole table is never read from disk on a guess.
  [[nodiscard]] std::shared_ptr<RecordCache::Request> following(std::size_t tokens) const {
    if (pool_.processors().gpu() == nullptr || table_.pack) return nullptr;
    const Records& records = pool_.tiers().records();
    for (std::size_t index = index_ + 1; index < member_.tables().size(); ++index) {
      const RecordTable& next = member_.tables()[index];
      if (next.pack || !records.serves(member_, next)) continue;
      const auto reader = records.read_stacks(member_, next, Tier::kGpu);
      if (!reader->only_crosses_the_link()) break;
      return std::make_shared<RecordCache::Request>(RecordCache::Request{
          next.name, reader, member_.first_table + index, {}, tokens, false, stream_});
    }
    return nullptr;
  }

  PoolCore& pool_;
  Member& member_;
  std::size_t index_;
  const RecordTable& table_;
  std::shared_ptr<RecordReader> reader_;
  std::shared_ptr<StackReader> stacks_;
  Stream stream_;
  Booking booking_;
  bool is_unfinished_ = false;
  bool is_within_split_ = false;
};

void Decoder::open_packs() {
  Tiers& tiers = pool_.tiers();
  std::map<std::string, std::shared_ptr<File>> files;
  for (const RecordTable& each : member_.tables()) {
    auto& reader = pack_readers_.emplace_back();
    if (!each.pack) continue;
    auto& file = files[each.pack->path];
    if (!file) file = File::open(each.pack->path, tiers.caching());
    reader =
        std::make_shared<PackReader>(tiers.processors(), tiers.disk(), tiers.transfer_buffers(),
                                     file, each.name, each.records, *each.pack);
  }
}

std::shared_ptr<RecordReader> Decoder::read_pack_into_ram(std::size_t table) const {
  return pack_readers_[table]->into_ram();
}

void Decoder::consider(Permit& permit, const Pass& pass) {
  if (pass.with_gradients) return stop(permit);
  member_.decoding.note_pass();
  if (member_.decodes || !member_.options.decoding) return;
  if (member_.trains_own_weights()) return consider_pausing_training(permit);
  if (!member_.decoding.is_on()) return;
  if (is_any_weight_leased()) return member_.decoding.interrupt();
  pool_.rearrange_soon();
}

// One that is leased could be written, behind its records' back.
bool Decoder::is_any_weight_leased() const {
  return std::ranges::any_of(member_.parameters, [this](const Parameter& each) {
    return each.has_weight() && pool_.store().leased(each.weight);
  });
}

void Decoder::consider_pausing_training(Permit& permit) {
  // What is in memory is written out, and read again when training resumes.
  const Tiers::Blueprint& now = pool_.tiers().present();
  if (!member_.decoding.pause_training_if_it_pays(2 * (now.gpu_bytes + now.ram_bytes))) return;
  if (is_any_weight_leased() || permit.is_any_request_open()) return member_.decoding.interrupt();
  pool_.rearrange_soon();
  const auto error = capture_error([&] { pool_.adapt(permit, false); });
  // There may be no room on disk for what was in RAM.
  if (!member_.decodes) member_.decoding.interrupt();
  if (error) std::rethrow_exception(error);
}

void Decoder::note_whole_fetch(std::size_t table, std::size_t tokens) {
  const Permit permit(pool_.permits());
  const RecordTable& layer = table_at(table);
  if (member_.decodes) return;
  double bytes = 0;
  for (const ParameterId id : layer.weights) {
    const Parameter& each = member_.parameters[id];
    if (!each.has_weight() || !pool_.store().streamed(each.weight)) continue;
    const bool is_on_disk = pool_.store().home(each.weight) == Tier::kDisk;
    bytes += static_cast<double>(each.bytes()) / (is_on_disk ? 1 : kLinkOverDisk);
  }
  const double chosen = static_cast<double>(std::min(layer.records_per_token, layer.records)) /
                        static_cast<double>(layer.records);
  const double unused = std::pow(1 - chosen, static_cast<double>(tokens));
  member_.decoding.note_waste(static_cast<std::size_t>(bytes * unused));
}

void Decoder::stop(Permit& permit) {
  const DecodingSwitch before = member_.decoding;
  member_.decoding.interrupt();
  if (!member_.decodes) return;
  try {
    pool_.arrange(permit);
  } catch (...) {
    if (member_.decodes) member_.decoding = before;
    throw;
  }
}

bool Decoder::make_room_for_whole(Permit& permit, Access access) {
  pool_.reclaim_window();
  try {
    if (pool_.store().window_in_use()) {
      member_.decoding.interrupt();
      pool_.rearrange_soon();
      throw BudgetError(
          "a weight that is read in parts cannot be changed while others are in use. Change it "
          "between passes, and drop any views of weights that you keep.");
    }
    stop(permit);
    return true;
  } catch (const BudgetError&) {
    if (access != Access::kRead) throw;
    return false;
  }
}

bool Decoder::reads_rows(ParameterId id) const {
  const Permit permit(pool_.permits());
  return member_.decodes && pool_.store().streamed(member_.owned(id).weight);
}

void Decoder::read_rows(ParameterId id, std::size_t row_elements,
                        std::span<const std::int64_t> rows, void* to) {
  Permit permit(pool_.permits(), member_.values, Booking::kUse);
  Parameter& parameter = member_.owned(id);
  member_.note_forward_use(parameter);
  const std::size_t row_bytes = row_elements * size_of(parameter.dtype);
  std::vector<std::size_t> offsets;
  for (const std::int64_t row : rows) {
    if (row_bytes == 0 || static_cast<std::size_t>(row) >= parameter.bytes() / row_bytes) {
      throw Error(parameter.name + " has no row " + std::to_string(row));
    }
    offsets.push_back(static_cast<std::size_t>(row) * row_bytes);
  }
  pool_.reporter().note_activity(member_);
  StallMeter meter(pool_.processors(), 0);
  const ExtentId weight = parameter.weight;
  permit.wait([&] { pool_.store().gather(weight, offsets, row_bytes, Place::of(Address{to})); });
  meter.charge(StallMeter::Reason::kLoad, parameter.name);
}

const RecordTable& Decoder::table_at(std::size_t index) const {
  if (index >= member_.tables().size()) throw Error("there is no table " + std::to_string(index));
  return member_.tables()[index];
}

bool Decoder::reads_records(std::size_t table) const {
  const Permit permit(pool_.permits());
  return pool_.tiers().records().serves(member_, table_at(table));
}

bool Decoder::reads_any_records() const {
  const Permit permit(pool_.permits());
  return std::ranges::any_of(member_.tables(), [this](const RecordTable& each) {
    return pool_.tiers().records().serves(member_, each);
  });
}

bool Decoder::read_records(std::size_t table, std::span<const std::int32_t> uses,
                           std::size_t tokens, Stream stream, const UseRecords& use) {
  Request request(*this, table, stream);
  if (!request.start(uses, tokens)) return false;
  // The slots' memory goes back to the pool's allocator.
  const auto owner = std::make_shared<std::pair<std::shared_ptr<PoolCore>, std::shared_ptr<void>>>(
      pool_.shared_from_this(), pool_.tiers().records().cache().memory());
  for (auto ready = request.next(); !ready.empty(); ready = request.next()) {
    std::vector<Record> records;
    for (const RecordCache::Ready& each : ready) {
      Record& record = records.emplace_back(Record{each.record, {}});
      for (std::byte* part : request.parts_of(each)) record.parts.emplace_back(owner, part);
    }
    use(std::move(records));
  }
  return true;
}

bool Decoder::apply_experts(std::size_t table, const ExpertPass& pass, Stream stream) {
  const ExpertLoop loop(pool_.processors(), pass, table_at(table).records);
  return read_records(table, loop.uses(), pass.tokens, stream, [&](std::vector<Record> ready) {
    std::vector<Expert> experts;
    experts.reserve(ready.size());
    for (Record& each : ready) experts.push_back({each.index, std::move(each.parts)});
    loop.run(std::move(experts));
  });
}

bool Decoder::apply_neurons(std::size_t table, std::span<const std::int32_t> uses,
                            const NeuronPass& pass, Stream stream) {
  const RecordTable& layer = table_at(table);
  if (!layer.pack) throw Error(layer.name + " has no pack");
  element::NeuronArgs args = args_for(*layer.pack, layer.records, pass);
  const DType dtype = layer.pack->dtype;
  Request request(*this, table, stream);
  if (!request.start(uses, pass.tokens)) return false;
  for (auto ready = request.next(); !ready.empty(); ready = request.next()) {
    for (std::size_t first = 0; first < ready.size(); first += args.count) {
      args.count = std::min<element::U32>(element::kMostNeurons, ready.size() - first);
      for (std::size_t i = 0; i < args.count; ++i) {
        args.neurons[i] = static_cast<element::U32>(ready[first + i].record);
        args.records[i] = ready[first + i].slot;
      }
      pool_.processors().apply_neurons(stream, dtype, args);
    }
  }
  return true;
}

void Decoder::apply_experts(const ExpertStacks& stacks, const ExpertPass& pass) {
  ExpertLoop(pool_.processors(), pass, stacks.experts).run(stacks);
}

void Decoder::multiply_chosen(const ChosenProducts& products) {
  Permit(pool_.permits()).wait([&] { overspill::multiply_chosen(pool_.processors(), products); });
}

void Decoder::decode(const RowsToDecode& rows, Stream stream) {
  Permit(pool_.permits()).wait([&] { pool_.processors().decode(stream, rows); });
}

void Decoder::multiply(const MatrixProducts& products, Stream stream) {
  multiply(std::span(&products, 1), stream);
}

void Decoder::multiply(std::span<const MatrixProducts> all, Stream stream) {
  Permit(pool_.permits()).wait([&] { pool_.processors().multiply(stream, all); });
}

void Decoder::multiply(const PairProducts& products, Stream stream) {
  Gpu* gpu = pool_.processors().gpu();
  if (gpu == nullptr) throw Error("only a GPU multiplies by matrices that it finds itself");
  Permit(pool_.permits()).wait([&] { gpu->multiply_pairs(stream, products); });
}

void Decoder::run(DType dtype, const LayerWork& work, Stream stream) {
  Permit(pool_.permits()).wait([&] { pool_.processors().run(stream, dtype, work); });
}

}  // namespace overspill
