#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/lease.h"
#include "kernels/layer_work.h"
#include "records/tables.h"

namespace overspill {

class PoolCore;
class PackReader;
class RecordReader;
class Permit;
struct ChosenProducts;
struct ExpertPass;
struct ExpertStacks;
struct MatrixProducts;
struct Member;
struct PairProducts;
struct RowsToDecode;

// Reads only the rows and records that a model's tokens use, and switches to and from that.
class Decoder {
 public:
  Decoder(PoolCore& pool, Member& member) : pool_(pool), member_(member) {}

  // Whether the model is decoding, and rows of this weight are better read than fetched.
  [[nodiscard]] bool reads_rows(ParameterId id) const;
  // Copies rows to `to` in RAM, end to end, and blocks.
  void read_rows(ParameterId id, std::size_t row_elements, std::span<const std::int64_t> rows,
                 void* to);

  // Whether the three calls further below would serve this table now. If not, they return false
  // with nothing done, and the caller should fetch the table's weights.
  [[nodiscard]] bool reads_records(std::size_t table) const;
  [[nodiscard]] bool reads_any_records() const;
  // The caller is about to fetch them, for a pass of so many tokens without gradients. Enough of
  // that pauses a model's training, and its records are then served.
  void note_whole_fetch(std::size_t table, std::size_t tokens);
  struct Record {
    std::size_t index = 0;
    std::vector<std::shared_ptr<void>> parts;  // One for each of the table's weights.
  };
  using UseRecords = std::function<void(std::vector<Record>)>;
  // Gives `use` the records that any of `tokens` tokens uses, a few at a time as they arrive. They
  // hold for the work that it queues. No other thread moves weights meanwhile; if `use` does, this
  // throws Error.
  bool read_records(std::size_t table, std::span<const std::int32_t> uses, std::size_t tokens,
                    Stream stream, const UseRecords& use);
  // Runs the experts that the pass chose.
  bool apply_experts(std::size_t table, const ExpertPass& pass, Stream stream);
  // Runs the neurons that are used, from a table with a pack. Results do not depend on the cache.
  bool apply_neurons(std::size_t table, std::span<const std::int32_t> uses, const NeuronPass& pass,
                     Stream stream);

  // These work on memory that the caller has leased, where the model computes.
  void apply_experts(const ExpertStacks& stacks, const ExpertPass& pass);
  void multiply_chosen(const ChosenProducts& products);
  void decode(const RowsToDecode& rows, Stream stream);
  void multiply(const MatrixProducts& products, Stream stream);
  // None of them may read what another writes.
  void multiply(std::span<const MatrixProducts> all, Stream stream);
  void run(DType dtype, const LayerWork& work, Stream stream);
  // Throws Error without a GPU.
  void multiply(const PairProducts& products, Stream stream);

  // ---- For the rest of the model, within its permit

  // Once the model has joined. Throws FormatError or BudgetError.
  void open_packs();
  [[nodiscard]] std::shared_ptr<RecordReader> read_pack_into_ram(std::size_t table) const;
  // A pass begins, which may start or end the decoding.
  void consider(Permit& permit, const Pass& pass);
  // Arranges for whole weights and gradients. Throws BudgetError, and then goes on decoding.
  void stop(Permit& permit);
  // Whether a weight that is read in parts can be fetched whole, once room has been made for it.
  bool make_room_for_whole(Permit& permit, Access access);

 private:
  class Request;

  void consider_pausing_training(Permit& permit);
  [[nodiscard]] bool is_any_weight_leased() const;
  // Throws Error if there is no such table.
  [[nodiscard]] const RecordTable& table_at(std::size_t index) const;

  PoolCore& pool_;
  Member& member_;
  std::vector<std::shared_ptr<PackReader>> pack_readers_;  // By table; null for stacks.
};

}  // namespace overspill
