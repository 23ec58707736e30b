// Deciding, before an engine is made, whether a pack is worth using.

#include <algorithm>
#include <random>

#include "engine/engine_impl.h"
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

bool Engine::pack_is_faster(const std::vector<ParameterSpec>& parameters,
                            const EngineOptions& options,
                            std::span<const double> window_fractions) {
  const auto* pack = options.decoding && !options.decoding->tables.empty()
                         ? &options.decoding->tables.front().pack
                         : nullptr;
  if (pack == nullptr || !pack->has_value()) return false;
  const std::vector<Parameter> described = describe_parameters(parameters, options);
  Tiers tiers(Hardware::detect(options.gpu), options, described);
  const Workload workload = tiers.workload_of(described, true);
  const Allocator::Usage ram = tiers.allocator().usage(Tier::kRam);
  const std::size_t free_ram = ram.limit_bytes - ram.used_bytes;
  const SparseChoice choice{workload, free_ram + tiers.allocator().usage(Tier::kGpu).limit_bytes,
                            window_fractions};
  if (choice.dense_bytes() == 0) return false;

  const auto file = File::open(pack->value().path, tiers.caching());
  const std::size_t long_bytes =
      round_down(std::min({kMiB, free_ram, std::size_t{file->size_bytes()}}), kPageBytes);
  const Allocation buffer =
      tiers.allocator().allocate(Tier::kRam, long_bytes, false, "timing the disk");
  const std::size_t short_bytes = std::min(long_bytes, padded(workload.record_bytes));
  return choice.favours_records(
      reads_per_second(tiers.disk(), *file, buffer, long_bytes, kLongReads) *
          static_cast<double>(long_bytes),
      reads_per_second(tiers.disk(), *file, buffer, short_bytes, kShortReads));
}

}  // namespace overspill
