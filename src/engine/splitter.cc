#include "engine/splitter.h"

#include <algorithm>
#include <utility>

#include "engine/decoder.h"
#include "engine/pool_core.h"
#include "overspill/error.h"
#include "records/techniques.h"

namespace overspill {
namespace {

// A thread that waits for the request or the booking gets its turn after so many passes.
constexpr std::size_t kMostTimesResumed = 64;

}  // namespace

Splitter::~Splitter() {
  capture_error([this] {
    Permit permit(pool_.permits(), Permit::kGlance);
    if (thread_ != std::thread::id()) stop(permit);
  });
}

bool Splitter::is_own() const { return thread_ == std::this_thread::get_id(); }

bool Splitter::spills() const {
  const auto& decoding = member_.options.decoding;
  if (pool_.processors().gpu() == nullptr || !decoding) return false;
  const auto is_away = [this](ParameterId id) {
    const Parameter& each = member_.parameters[id];
    return each.has_weight() && each.arranged.weight_home != Tier::kGpu;
  };
  const auto is_cached = [&](const RecordTable& table) {
    return member_.decodes && std::ranges::any_of(table.weights, is_away);
  };
  return decoding->can_split && (std::ranges::any_of(decoding->multiplied, is_away) ||
                                 std::ranges::any_of(decoding->tables, is_cached));
}

bool Splitter::begin(Stream stream) {
  Permit permit(pool_.permits(), member_.values, Booking::kUse);
  if (is_own() || stopped_.contains(std::this_thread::get_id()) || !spills()) return false;
  permit.begin_request([this](Permit& own) { stop(own); });
  bool has_begun = false;
  const std::exception_ptr error = capture_error([&] {
    if (!spills()) return;
    std::vector<SplitServer::Table> tables;
    if (!find_sources(tables)) {
      permit.wait([this] { pool_.store().drain(); });
      if (!find_sources(tables)) return;
    }
    SplitServer* server = pool_.tiers().split_server(permit);
    if (server == nullptr) return;
    const auto is_served = [](const SplitServer::Table& each) { return each.records > 0; };
    RecordCache* cache =
        std::ranges::any_of(tables, is_served) ? pool_.tiers().records().find_cache() : nullptr;
    pool_.tiers().records().forget_if_outdated(permit);
    if (cache != nullptr) permit.wait([cache] { cache->rest(); });
    member_.splits_records = cache != nullptr;
    server->open(cache, std::move(tables));
    has_begun = true;
  });
  if (!has_begun) permit.end_request();
  if (error) std::rethrow_exception(error);
  if (!has_begun) return false;
  pool_.reporter().note_activity(member_);
  thread_ = std::this_thread::get_id();
  stream_ = stream;
  times_resumed_ = 0;
  member_.splits = true;
  booking_.emplace(member_.values, Booking::kUse);
  if (member_.decodes && !permit.are_others_at_work()) {
    borrow_window(*pool_.tiers().split_server(permit));
  }
  return true;
}

// Returns false if a change to any of them has yet to reach its home.
bool Splitter::find_sources(std::vector<SplitServer::Table>& tables) {
  sources_.clear();
  reads_disk_ = false;
  tables.assign(member_.tables().size(), {});
  const auto& decoding = member_.options.decoding;
  if (!decoding) return false;
  for (const ParameterId id : decoding->multiplied) {
    const Parameter& each = member_.parameters[id];
    if (!each.has_weight() || !each.arranged.is_split) continue;
    const std::byte* home = pool_.store().current_home_in_ram(each.weight);
    if (home == nullptr || each.is_torn) return false;
    sources_[id] = {home, 0, 0, each.bytes(), kMostSplitTokens};
  }
  // A staging buffer on its way to the GPU could keep the server's reads waiting for the driver.
  const auto is_staged = [this](const Parameter& each) {
    const Parameter::Arranged& arranged = each.arranged;
    return each.has_weight() && arranged.weight_home != Tier::kGpu && !arranged.is_read_in_parts &&
           pool_.store().place_of_home(each.weight).kind != Place::Kind::kPinned;
  };
  const bool stages = !tables.empty() && std::ranges::any_of(member_.parameters, is_staged);
  for (std::size_t i = 0; i < tables.size(); ++i) find_experts(i, stages, tables[i]);
  find_routers(tables);
  find_neurons(stages, tables);
  return true;
}

// Unless RAM has room for any number that may fire, they all move to the GPU as a prompt's do.
void Splitter::find_neurons(bool stages_weights, std::vector<SplitServer::Table>& tables) {
  Records& records = pool_.tiers().records();
  const RecordCache* cache = records.find_cache();
  const auto has_room = [cache](const RecordTable& each) {
    return each.records <= cache->most_located();
  };
  // A worker checks what is read, while another may be waiting for the driver.
  const bool suits = !stages_weights && pool_.processors().workers().size() > 1 &&
                     !sparse_goes_without("cores") && cache != nullptr && cache->has_ample_ram() &&
                     std::ranges::all_of(member_.tables(), has_room);
  std::vector<const PackedNeurons*> packs(tables.size());
  for (std::size_t i = 0; suits && i < tables.size(); ++i) {
    const RecordTable& table = member_.tables()[i];
    if (!table.pack || !records.serves(member_, table)) continue;
    tables[i].request = {table.name, decoder_.read_pack_into_ram(i), member_.first_table + i};
    tables[i].records = table.records;
    packs[i] = tables[i].pack = &*table.pack;
    reads_disk_ = true;
  }
  // A change to a small weight can outdate a pack, and moves nothing.
  if (!packs_.empty() && packs != packs_) pool_.outdate_captures();
  packs_ = std::move(packs);
}

// Captured kernels may meet any of them, so they must all be alike.
void Splitter::find_routers(std::vector<SplitServer::Table>& tables) const {
  std::vector<const Parameter*> routers;
  for (const RecordTable& table : member_.tables()) {
    if (!table.router || table.records != member_.tables().front().records) return;
    const Parameter& own = *routers.emplace_back(&member_.parameters[*table.router]);
    const bool suits = own.has_weight() && own.dtype != DType::kByte &&
                       own.elements % table.records == 0 &&
                       table.records <= element::kMostScoredExperts;
    if (!suits || own.dtype != routers[0]->dtype || own.elements != routers[0]->elements) return;
  }
  for (std::size_t index = 0, next = 1; next < tables.size(); ++next) {
    if (tables[next].records == 0) continue;
    SplitServer::Table& table = tables[std::exchange(index, next)];
    const std::size_t experts = tables[next].records;
    table.router_form.emplace(routers[next]->dtype, experts, routers[next]->elements / experts);
    const Place home = pool_.store().place_of_home(routers[next]->weight);
    table.next = next;
    table.next_router = home.on_gpu() ? home.data : nullptr;
  }
}

void Splitter::find_experts(std::size_t index, bool stages_weights, SplitServer::Table& found) {
  const RecordTable& table = member_.tables()[index];
  Records& records = pool_.tiers().records();
  if (table.pack || !records.serves(member_, table)) return;
  const auto reader = records.read_stacks(member_, table, Tier::kRam);
  auto homes = std::make_shared<std::vector<RecordCache::HomeInRam>>();
  for (const StackReader::Stack& stack : reader->stacks()) {
    found.offsets_in_slot.push_back(stack.offset_in_slot);
    if (!stack.home.in_ram()) continue;
    homes->push_back({stack.home.data, stack.part_bytes, stack.offset_in_slot});
  }
  const bool is_in_ram = homes->size() == table.weights.size();
  if (!is_in_ram && stages_weights) return;
  reads_disk_ |= !is_in_ram;
  found.records = table.records;
  found.request = {table.name, reader, member_.first_table + index};
  if (is_in_ram) found.request.homes = std::move(homes);
  const std::size_t most = records.cache().most_located();
  for (std::size_t part = 0; part < table.weights.size(); ++part) {
    sources_[table.weights[part]] = {nullptr, index, part, reader->stacks()[part].part_bytes,
                                     is_in_ram || table.records <= most ? SIZE_MAX : most};
  }
}

// Only prompts pass through the window, and they leave it full of matrices that a token needs too.
void Splitter::borrow_window(SplitServer& server) {
  SplitServer::Copies copies;
  for (const auto& [id, source] : sources_) {
    if (source.matrix == nullptr) continue;
    const ExtentId weight = member_.parameters[id].weight;
    if (const std::byte* copy = pool_.store().acquire_if_loaded(weight)) {
      borrowed_.push_back(weight);
      copies[source.matrix] = copy;
    }
  }
  if (copies.empty()) return;
  server.use_copies(std::move(copies));
  pool_.lend_window([this, &server] { return_window(server, stream_); });
}

void Splitter::return_window(SplitServer& server, std::optional<Stream> after) {
  server.use_copies({});
  pool_.store().release_together(std::exchange(borrowed_, {}), after);
}

void Splitter::stop(Permit& permit) {
  member_.splits = false;
  left_.reset();
  SplitServer& server = *pool_.tiers().split_server(permit);
  conclude(permit, server,
           permit.wait([&] { return capture_error([&] { server.close(stream_); }); }));
}

void Splitter::conclude(Permit& permit, SplitServer& server, std::exception_ptr error) {
  if (!borrowed_.empty()) {
    pool_.lend_window({});
    return_window(server, std::nullopt);
  }
  stopped_[std::exchange(thread_, {})] = {stream_, std::move(error), server.timeouts()};
  sources_.clear();
  booking_.reset();
  pool_.reporter().note_activity(member_);
  permit.end_request();
}

void Splitter::leave() {
  std::weak_ptr<Splitter*> left;
  Stream stream = 0;
  if (const Permit permit(pool_.permits(), Permit::kUrgent); is_own() && !reads_disk_) {
    member_.splits = false;
    left = left_ = std::make_shared<Splitter*>(this);
    stream = stream_;
  }
  if (left.expired()) return end();
  // It never gives up its permit, so the pass's own thread cannot be stopping it too.
  const auto errand = [left](Permit& permit) {
    if (left.expired()) return;
    Splitter& self = **left.lock();
    self.left_.reset();
    SplitServer& server = *self.pool_.tiers().split_server(permit);
    self.conclude(permit, server, capture_error([&] { server.close(std::nullopt); }));
  };
  // If the GPU has failed, `end` finds that too.
  pool_.processors().fence(stream,
                           [&permits = pool_.permits(), left, errand](const std::exception_ptr&) {
                             if (!left.expired()) capture_error([&] { permits.run_soon(errand); });
                           });
}

bool Splitter::is_finishing() const {
  Permit permit(pool_.permits(), Permit::kUrgent);
  return is_left_sound(permit);
}

bool Splitter::is_left_sound(Permit& permit) const {
  return left_ && is_own() && !pool_.tiers().split_server(permit)->has_failed();
}

bool Splitter::resume(Stream stream) {
  Permit permit(pool_.permits(), Permit::kUrgent);
  if (!is_left_sound(permit) || stream != stream_ || permit.are_others_at_work() ||
      times_resumed_ == kMostTimesResumed) {
    return false;
  }
  ++times_resumed_;
  left_.reset();
  member_.splits = true;
  pool_.reporter().note_activity(member_);
  return true;
}

void Splitter::stop_if_left(Permit& permit) {
  if (left_ && is_own()) stop(permit);
}

void Splitter::end() {
  Permit permit(pool_.permits(), Permit::kUrgent);
  const bool was_cut_short = !is_own();
  if (!was_cut_short) stop(permit);
  const auto own = stopped_.extract(std::this_thread::get_id());
  if (own.empty()) return;
  if (own.mapped().error) std::rethrow_exception(own.mapped().error);
  // A graph that was being replayed may have gone on asking.
  SplitServer& server = *pool_.tiers().split_server(permit);
  if (was_cut_short) permit.wait([&] { server.check(own.mapped().stream, own.mapped().timeouts); });
}

bool Splitter::is_splitting(Stream stream) const {
  const Permit permit(pool_.permits(), Permit::kGlance);
  return member_.splits && is_own() && stream == stream_;
}

const Splitter::Source* Splitter::source_for(ParameterId id, const MatrixForm& form,
                                             std::size_t pairs, DType dtype) const {
  const auto found = sources_.find(id);
  const bool fits = member_.splits && is_own() && found != sources_.end() &&
                    found->second.bytes == form.bytes() && pairs <= found->second.most_pairs &&
                    SplitServer::has_room(form, pairs, dtype);
  return fits ? &found->second : nullptr;
}

bool Splitter::takes(ParameterId id, const MatrixForm& form, std::size_t pairs, DType dtype) const {
  const Permit permit(pool_.permits(), Permit::kGlance);
  return source_for(id, form, pairs, dtype) != nullptr;
}

void Splitter::multiply(ParameterId id, const SplitProduct& product, Stream stream) {
  Permit permit(pool_.permits());
  const Source* source = source_for(id, product.form, product.pairs, product.dtype);
  if (source == nullptr || (source->matrix == nullptr) == (product.choices == nullptr) ||
      product.pairs_per_input == 0 || product.pairs % product.pairs_per_input != 0) {
    throw Error("this product with " + member_.parameter(id).name + " cannot be split now");
  }
  SplitServer& server = *pool_.tiers().split_server(permit);
  permit.wait([&] {
    source->matrix != nullptr ? server.queue(stream, product, source->matrix)
                              : server.queue(stream, product, source->table, source->part);
  });
}

bool Splitter::fits_neurons(std::size_t table, std::size_t tokens) const {
  return member_.splits && is_own() && table < packs_.size() && packs_[table] != nullptr &&
         SplitServer::has_room(*packs_[table], member_.tables()[table].records, tokens);
}

bool Splitter::takes_neurons(std::size_t table, std::size_t tokens) const {
  const Permit permit(pool_.permits(), Permit::kGlance);
  return fits_neurons(table, tokens);
}

void Splitter::apply_neurons(std::size_t table, std::size_t tokens, float* operands, double* totals,
                             Stream stream) {
  Permit permit(pool_.permits());
  if (!fits_neurons(table, tokens)) throw Error("these neurons cannot be split now");
  SplitServer& server = *pool_.tiers().split_server(permit);
  permit.wait([&] { server.queue_neurons(stream, table, tokens, operands, totals); });
}

bool Splitter::look_up(ParameterId id, std::size_t row_bytes, const std::int64_t* rows,
                       std::size_t count, void* to) {
  Permit permit(pool_.permits());
  const Parameter& table = member_.owned(id);
  // Only such a weight ends the pass before it is written.
  if (!member_.splits || !is_own() || !table.arranged.is_read_in_parts) return false;
  const std::byte* home = pool_.store().current_home_in_ram(table.weight);
  // Rows cross in words of two bytes.
  const bool suits = row_bytes > 0 && row_bytes % 2 == 0 && count > 0 &&
                     count <= kMostSplitTokens && count * row_bytes <= element::kMailboxValueBytes;
  if (home == nullptr || !suits) return false;
  const MatrixForm words(DType::kFloat16, table.bytes() / row_bytes, row_bytes / 2);
  SplitServer& server = *pool_.tiers().split_server(permit);
  permit.wait([&] { server.queue_lookup(stream_, words, home, rows, count, to); });
  return true;
}

}  // namespace overspill
