#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "device/processors.h"
#include "records/record_reader.h"
#include "records/shelf.h"

namespace overspill {

// Keeps the records that recent tokens used most, where the engine computes. With a GPU, those
// that it displaces move to a second shelf in RAM, so that no record takes room on both.
//
// It serves one request at a time, from one thread at a time. A record is read at most once for a
// request, however small the cache.
class RecordCache {
 public:
  struct Request {
    std::string name;
    std::shared_ptr<RecordReader> reader;
    std::size_t table = 0;
    std::span<const std::int32_t> uses;  // For each record of the table, by how many tokens.
    std::size_t tokens = 1;
    bool in_order = false;  // Otherwise records come as they are ready, so hits come first.
    Stream stream = 0;      // On which they will be used.
  };
  using Ready = RecordReader::Target;

  // `near` is where the engine computes, and has room for a slot. `far` may be empty.
  RecordCache(Processors& processors, std::span<const std::size_t> table_sizes,
              std::size_t slot_bytes, Allocation near, Allocation far);
  RecordCache(const RecordCache&) = delete;
  RecordCache& operator=(const RecordCache&) = delete;
  ~RecordCache();

  // Gives up any earlier request, and starts to read what is missing.
  void begin(Request request);
  // Blocks until more records are ready, and returns none after the last. They stay in place for
  // the work that is queued before the next call. After a failed read, the cache is empty.
  std::vector<Ready> next();
  // Forgets every record, since their homes are about to change. `next` then throws Error.
  void clear();

  // Keeps the slots' memory alive.
  [[nodiscard]] std::shared_ptr<void> memory() const { return near_.allocation(); }

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class State : std::uint8_t { kWaiting, kLoading, kReady, kGiven };
  struct Item {
    std::size_t record = 0;
    State state = State::kWaiting;
    bool was_missing = false;
  };
  struct Table {
    std::size_t first_key = 0;
    double passes = 0;
  };
  // Records whose slots have just been taken.
  struct Loads {
    std::vector<Copy> displaced;
    std::vector<Shelf::Slot> displaced_to;
    std::vector<Copy> promoted;
    std::vector<Ready> from_far;
    std::vector<Ready> from_home;
  };

  void release_given();
  void give_up();

  // All of these expect the lock to be held.
  [[nodiscard]] Shelf::Key key_of(std::size_t record) const;
  void note_uses();
  bool pin_if_present(Item& item);
  void load_more();
  void take_slot(Shelf::Slot slot, Item& item, Loads& loads);
  void fill(const Loads& loads);
  void arrive(std::span<const Ready> records, std::exception_ptr error);
  std::vector<Ready> collect();
  void finish_work(std::exception_ptr error);

  Processors& processors_;
  std::size_t slot_bytes_;
  std::vector<Table> tables_;
  std::vector<double> heat_;  // By key.
  Shelf near_;
  Shelf far_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Request request_;
  bool has_request_ = false;
  std::vector<Item> items_;   // By record.
  std::size_t started_ = 0;   // No item before this is waiting.
  std::size_t finished_ = 0;  // Every item before this has been given.
  std::size_t ahead_ = 0;     // Missing ones that have a slot, and have not been given.
  std::vector<Shelf::Slot> given_;
  std::size_t background_work_ = 0;
  std::exception_ptr error_;
};

}  // namespace overspill
