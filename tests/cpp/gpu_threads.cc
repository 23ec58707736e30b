#include "gpu_threads.h"

#include <array>

namespace overspill {

#define OVERSPILL_DECODE(Format) element::decode_lane<element::Format>,
#define OVERSPILL_MULTIPLY(Format) element::multiply_lane<element::Format>,

constexpr std::size_t kThreadsPerRow = element::GpuLanes::kStep;

void decode_as_a_gpu(const std::vector<RowLaunch>& launches) {
  const std::array kernels{OVERSPILL_FORMATS(OVERSPILL_DECODE)};
  for (const auto& [encoding, args, threads] : launches) {
    for (std::size_t thread = 0; thread < threads; ++thread) {
      kernels.at(encoding)(args, thread / kThreadsPerRow, thread % kThreadsPerRow);
    }
  }
}

void multiply_as_a_gpu(const std::vector<ProductLaunch>& launches) {
  const std::array kernels{OVERSPILL_FORMATS(OVERSPILL_MULTIPLY)};
  for (const auto& [encoding, all, threads] : launches) {
    for (std::size_t product = 0; product < threads / kThreadsPerRow; ++product) {
      const element::U32 row = product / all.rows.vectors;
      const element::U32 vector = product % all.rows.vectors;
      const element::RowArgs args = all.for_pair(vector);
      if (row >= args.band.rows) continue;
      std::array<float, kThreadsPerRow> sums{};
      for (std::size_t lane = 0; lane < sums.size(); ++lane) {
        sums[lane] = kernels.at(encoding)(args, row, vector / all.pairs_per_input, lane);
      }
      for (std::size_t half = sums.size() / 2; half > 0; half /= 2) {
        for (std::size_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
      }
      args.output(std::size_t{vector} * args.matrix_rows + args.band.place_of(row), sums[0]);
    }
  }
}

}  // namespace overspill
