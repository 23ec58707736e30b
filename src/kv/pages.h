#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kv/room.h"
#include "store/mover.h"

namespace overspill {

inline constexpr std::size_t kTokensPerPage = 16;

using KvPageId = std::uint32_t;

// The pages of one KV cache, each with a home in RAM or on disk. A page has a **sheet** for each
// layer, which is a row for each of its tokens. Not thread-safe.
class KvPages {
 public:
  struct Machinery {
    Processors& processors;
    Allocator& allocator;
    Scratch& scratch;
    Mover& mover;
    KvRoom& room;
  };
  KvPages(Machinery machinery, std::vector<std::size_t> row_bytes, bool is_attended_to);
  KvPages(const KvPages&) = delete;
  KvPages& operator=(const KvPages&) = delete;
  ~KvPages();

  // ---- Owners (pages.cc). A page is freed once no sequence uses it and it is not kept.

  // With one user, and no home until it is settled.
  KvPageId add();
  void use(KvPageId id);
  void release(KvPageId id);
  void keep(KvPageId id);
  void stop_keeping(KvPageId id);
  [[nodiscard]] bool is_shared(KvPageId id) const;

  // ---- Homes (pages.cc)

  struct Need {
    KvPageId id;
    bool stays_partial;  // Later passes will write it again.
  };
  // Tells the room what the pages take, and that so many more are coming.
  void tell_room(std::size_t coming = 0);
  // Gives homes to those that have none, and brings others to RAM if there is room. Idle pages make
  // way for any, and full ones for those that stay partial. Throws StorageError.
  void settle(std::vector<Need> needs);
  void copy(KvPageId from, KvPageId to);

  // ---- Contents (pages_sheets.cc). These throw StorageError.

  // Some rows of one page's sheet, and the caller's memory for them.
  struct Run {
    KvPageId id;
    std::size_t first;
    std::size_t count;
    std::byte* rows;
  };
  // The rows after a run's are left undefined. No two runs may be of one page.
  void write(std::size_t layer, std::span<const Run> runs);
  void read(std::size_t layer, std::span<const Run> runs);
  // Calls `visit` with the sheets of `ids` in order, as many at a time as are in memory, while the
  // next ones are being read. Its first argument is the index in `ids` of the first.
  using Visit = std::function<void(std::size_t, std::span<const std::byte* const>)>;
  void sweep(std::size_t layer, std::span<const KvPageId> ids, const Visit& visit);

  [[nodiscard]] std::size_t row_bytes(std::size_t layer) const { return row_bytes_.at(layer); }
  [[nodiscard]] std::size_t page_bytes() const { return offsets_.back(); }
  Processors& processors() { return machinery_.processors; }

 private:
  struct Page {
    std::byte* frame = nullptr;
    std::optional<std::uint64_t> scratch_offset;
    std::uint32_t users = 0;
    std::uint32_t keepers = 0;
    bool is_partial = false;
    std::uint64_t last_use = 0;
  };

  void free_if_unowned(KvPageId id);
  void grow_to(std::size_t free_frames);
  void shrink_to(std::size_t slab_bytes);
  // Up to `count` of the pages in RAM that `may_go`, longest unused first.
  void evict(std::size_t count, const std::function<bool(const Page&)>& may_go);
  void move_to_disk(std::span<const KvPageId> ids);
  void move_to_ram(std::span<const KvPageId> ids);
  [[nodiscard]] static Place place_of(const Page& page);
  [[nodiscard]] static Transfer transfer(Place from, Place to, std::size_t bytes);
  [[nodiscard]] std::size_t sheet_bytes(std::size_t layer) const;
  // One of two buffers, through which sheets pass to and from the disk.
  std::span<std::byte> transit(std::size_t half);
  void in_parallel(std::size_t count, std::size_t bytes,
                   const std::function<void(std::size_t)>& body);

  Machinery machinery_;
  std::vector<std::size_t> row_bytes_;
  std::vector<std::size_t> offsets_;  // Of each sheet, and of the end.
  KvRoom::Tenant* tenant_ = nullptr;
  std::vector<Page> pages_;
  std::vector<KvPageId> free_ids_;
  std::vector<Allocation> slabs_;
  std::vector<std::byte*> free_frames_;
  std::vector<std::byte> transit_;
  std::size_t slab_bytes_ = 0;
  std::size_t in_use_ = 0;
  std::size_t on_disk_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace overspill
