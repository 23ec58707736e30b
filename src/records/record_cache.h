#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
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
  // One part of every record of a table, whose weight lives in RAM.
  struct HomeInRam {
    const std::byte* data = nullptr;
    std::size_t bytes = 0;  // Of each record's.
    std::size_t offset_in_slot = 0;

    [[nodiscard]] const std::byte* of(std::size_t record) const { return data + record * bytes; }
  };
  struct Request {
    std::string name;
    std::shared_ptr<RecordReader> reader;
    std::size_t table = 0;
    std::span<const std::int32_t> uses{};  // For each record of the table, by how many tokens.
    std::size_t tokens = 1;
    bool in_order = false;  // Otherwise records come as they are ready, so hits come first.
    Stream stream = 0;      // On which they will be used.
    // For `locate`, if all of the table lives in RAM.
    std::shared_ptr<const std::vector<HomeInRam>> homes{};
    // The next table's, without uses. If this one is a long prompt's and uses nearly all of its
    // table, that one is started as if all of it were wanted, as soon as the link is free. The next
    // `begin` goes on with it.
    std::shared_ptr<const Request> following{};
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
  // Any thread may call this, and must before it frees a weight that the cache could be reading.
  void await_transfers();
  // Forgets every record, since their homes are about to change. `next` then throws Error.
  void clear();

  // ---- With a GPU, for passes that use records where they lie (record_cache_in_place.cc)

  struct Located {
    std::size_t record = 0;
    const std::byte* slot = nullptr;  // Null if it is at its home.
    Tier tier = Tier::kRam;
  };
  // Before such a pass. Blocks until earlier requests have ended.
  void rest();
  // Returns the records that are in memory, and starts to read the others into RAM. All stay in
  // place until the next call, or `promote`. These two never wait for the GPU or call its driver.
  std::vector<Located> locate(Request request);
  // Which shelf has it, or else the disk.
  [[nodiscard]] Tier shelf_of(std::size_t table, std::size_t record);
  // Blocks until more have been read, and returns none after the last. Call it until then.
  std::vector<Located> await_reads();
  // Starts to read into RAM a record that the next call of `locate` is likely to want, unless an
  // earlier one is still on its way or the shelf is small. A failure counts only if it is wanted.
  void read_ahead(const Request& request, std::size_t record);
  void await_read_ahead();

  // A slot on the GPU that stays empty and pinned while its record is copied there.
  struct Vacancy {
    std::size_t table = 0;
    std::size_t record = 0;
    std::byte* slot = nullptr;
  };
  // For the hottest of these records. There is none while records are being promoted.
  std::optional<Vacancy> vacate_for(std::size_t table, std::span<const std::size_t> records);
  void fill_vacancy(const Vacancy& vacancy, bool has_arrived);
  // Once the GPU has finished the pass. Starts to move there the hottest records that it used.
  void promote();
  // How many records one call of `locate` can hold in RAM.
  [[nodiscard]] std::size_t most_located() const { return far_.capacity() / 2; }

  // What `locate` reads goes to RAM. A much smaller shelf there would lose most of it before
  // `promote` had moved it to the GPU.
  [[nodiscard]] bool has_ample_ram() const { return 4 * far_.capacity() >= near_.capacity(); }

  // Keeps the slots' memory alive.
  [[nodiscard]] std::shared_ptr<void> memory() const { return near_.allocation(); }

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class State : std::uint8_t { kWaiting, kLoading, kReady, kGiven };
  struct Item {
    std::size_t record = 0;
    State state = State::kWaiting;
    bool was_missing = false;
    bool is_wanted = true;
  };
  struct Table {
    std::size_t first_key = 0;
    std::size_t records = 0;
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

  struct UsedInRam {
    Shelf::Key key = 0;
    std::size_t record = 0;
    std::shared_ptr<const std::vector<HomeInRam>> homes;
  };
  struct ReadAhead {
    Shelf::Key key = 0;
    Shelf::Slot slot = 0;
    bool is_wanted = false;
  };
  struct Promotion {
    Shelf::Key key = 0;
    Shelf::Slot from = Shelf::kNone;
    Shelf::Slot to = 0;
    Shelf::Key displaced = Shelf::kNone;
    Shelf::Slot refuge = Shelf::kNone;
  };
  struct Promotions {
    std::vector<Promotion> moves;
    std::vector<Copy> down;
    std::vector<Copy> up;
  };

  void finish_promotions(std::span<const Promotion> moves, bool succeeded);
  void release_given();
  void give_up();
  void drop_anticipated();

  // All of these expect the lock to be held.
  [[nodiscard]] Shelf::Key key_of(std::size_t record) const;
  [[nodiscard]] Shelf::Key key_of(std::size_t table, std::size_t record) const;
  void note_uses();
  void list_items();
  void anticipate();
  void keep_wanted_items();
  [[nodiscard]] std::size_t most_ahead() const;
  bool pin_if_present(Item& item);
  void load_more();
  [[nodiscard]] bool is_sweep() const;
  std::optional<Shelf::Slot> slot_for_sweep(std::size_t most_slots);
  [[nodiscard]] bool has_its_share(std::size_t passing_slots) const;
  void take_slot(Shelf::Slot slot, Item& item, Loads& loads);
  void fill(const Loads& loads);
  void arrive(std::span<const Ready> records, std::exception_ptr error);
  std::vector<Ready> collect();
  void finish_work(std::exception_ptr error);
  void read_into_ram(std::span<const std::size_t> records);
  void note_arrival(Shelf::Key key, const Ready& read, const std::exception_ptr& error,
                    bool is_wanted);
  void unpin_located();
  void plan_promotion(const UsedInRam& used, Shelf::Slot slot, Promotions& promotions);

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
  bool is_anticipated_ = false;
  std::vector<Item> items_;   // By record.
  std::size_t started_ = 0;   // No item before this is waiting.
  std::size_t finished_ = 0;  // Every item before this has been given.
  std::size_t ahead_ = 0;     // Missing ones that have a slot, and have not been given.
  std::vector<Shelf::Slot> given_;
  std::vector<Shelf::Slot> sweep_slots_;
  std::size_t background_work_ = 0;
  std::exception_ptr error_;

  // Pinned, on each shelf.
  std::vector<Shelf::Slot> located_near_;
  std::vector<Shelf::Slot> located_far_;
  std::optional<ReadAhead> read_ahead_;
  std::size_t reading_ = 0;
  std::vector<Located> arrived_;
  std::exception_ptr read_error_;
  std::vector<UsedInRam> used_in_ram_;  // In this pass.
  std::size_t filled_vacancies_ = 0;    // Likewise.
  bool is_promoting_ = false;
};

}  // namespace overspill
