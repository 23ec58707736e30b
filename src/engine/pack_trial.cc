#include "engine/pack_trial.h"

#include <algorithm>
#include <random>

#include "placement/sparse_choice.h"

namespace overspill {
namespace {

constexpr std::size_t kLongReads = 32;
constexpr std::size_t kShortReads = 1024;

// Reads at random places in the file, all into one buffer, whose contents do not matter.
double reads_per_second(DiskQueue& disk, const File& file, const Allocation& buffer,
                        std::size_t bytes, std::size_t count) {
  const std::size_t places = file.size_bytes() / bytes;
  std::minstd_rand random(count);
  const double start = now_seconds();
  Waiter reads;
  for (std::size_t i = 0; i < count; ++i) {
    disk.submit({&file, false, buffer.data(), bytes, random() % places * bytes}, Priority::kDemand,
                reads.add());
  }
  reads.wait();
  return static_cast<double>(count) / (now_seconds() - start);
}

}  // namespace

bool records_are_faster(Tiers& tiers, const Workload& workload, const TierBytes& budgets,
                        const std::string& path, std::span<const double> window_fractions) {
  const auto free_on = [&](Tier tier, std::size_t least_used) {
    return saturating_sub(budgets[index_of(tier)],
                          std::max(tiers.allocator().usage(tier).used_bytes, least_used));
  };
  const Staging staging = Staging::within(budgets[index_of(Tier::kRam)], SIZE_MAX / 4);
  const std::size_t free_ram = free_on(Tier::kRam, staging.bytes(false));
  const SparseChoice choice{workload, free_ram + free_on(Tier::kGpu, 0), window_fractions};
  if (choice.dense_bytes() == 0) return false;

  const auto file = File::open(path, tiers.caching());
  const std::size_t long_bytes =
      round_down(std::min(kMiB, std::size_t{file->size_bytes()}), kPageBytes);
  // The pool's own limits are not set until a model joins.
  Allocator allocator(tiers.processors());
  allocator.set_limit(Tier::kRam, kMiB);
  const Allocation buffer = allocator.allocate(Tier::kRam, long_bytes, false, "timing the disk");
  const std::size_t short_bytes = std::min(long_bytes, padded(workload.record_bytes));
  return choice.favours_records(
      reads_per_second(tiers.disk(), *file, buffer, long_bytes, kLongReads) *
          static_cast<double>(long_bytes),
      reads_per_second(tiers.disk(), *file, buffer, short_bytes, kShortReads));
}

}  // namespace overspill
