#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "device/processors.h"
#include "placement/balance.h"
#include "records/record_cache.h"
#include "split/crew.h"

namespace overspill {

// Copies one expert at a time from RAM to the GPU's cache, while the link would otherwise be idle.
// One of the crew calls the driver, which may block, so nothing here waits for a copy but `finish`.
// It is used by one thread at a time.
class Carrier {
 public:
  Carrier(Processors& processors, Crew& crew);

  // Starts on one of these experts of `request`, which has homes, and returns which. It takes none
  // if it is busy, or if they are not pinned. `cache` must last until `finish`.
  std::optional<std::size_t> start(RecordCache& cache, const RecordCache::Request& request,
                                   std::span<const std::size_t> experts, const Balance& balance);
  // The expert that is on its way, unless it is too late to wait for.
  [[nodiscard]] const RecordCache::Vacancy* expected() const;
  // If that has arrived, this gives it to the cache and returns true.
  bool deliver();
  // A prediction, for the expert that is on its way.
  [[nodiscard]] double seconds_left() const;
  // The last one was waited for until now.
  void note_wait(bool has_arrived);
  // Blocks until none is on its way. A copy that has failed loses nothing.
  void finish();

 private:
  Processors& processors_;
  Gpu& gpu_;
  element::Mailbox& mailbox_;
  Crew& crew_;

  RecordCache* cache_ = nullptr;
  std::optional<RecordCache::Vacancy> vacancy_;
  element::U32 number_ = 0;
  std::size_t bytes_ = 0;
  double started_ = 0;
  double deadline_ = 0;
  ByteCost cost_{kDesktopLinkRate};
  std::size_t turns_to_skip_ = 0;
  bool is_refused_ = false;  // By the driver. The errand writes it.
};

}  // namespace overspill
