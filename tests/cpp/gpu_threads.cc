#include "gpu_threads.h"

#include <array>

#include "base/bytes.h"

namespace overspill {
namespace {

using element::kBlockThreads;
using element::kWarpThreads;
using element::U32;

template <typename Format>
void multiply_as_a_warp(const element::WarpTask& task) {
  using Product = element::WarpProduct<Format>;
  std::array<typename Product::Sums, kWarpThreads> sums;
  for (U32 lane = 0; lane < kWarpThreads; ++lane) sums[lane] = Product::sums(task, lane);
  for (U32 half = Product::kRowThreads / 2; half > 0; half /= 2) {
    const auto before = sums;
    for (U32 lane = 0; lane < kWarpThreads; ++lane) {
      for (U32 i = 0; i < Product::kSums; ++i) sums[lane][i] += before[lane ^ half][i];
    }
  }
  for (U32 lane = 0; lane < kWarpThreads; ++lane) Product::finish(task, lane, sums[lane]);
}

}  // namespace

#define OVERSPILL_DECODE(Format) element::decode_thread<element::Format>,
#define OVERSPILL_MULTIPLY(Format) multiply_as_a_warp<element::Format>,

void decode_as_a_gpu(const std::vector<DecodeLaunch>& launches) {
  const std::array kernels{OVERSPILL_FORMATS(OVERSPILL_DECODE)};
  for (const auto& [encoding, args, threads] : launches) {
    for (std::size_t thread = 0; thread < round_up(threads, kBlockThreads); ++thread) {
      kernels.at(encoding)(args, thread / kBlockThreads, thread % kBlockThreads);
    }
  }
}

void multiply_as_a_gpu(const std::vector<ProductLaunch>& launches) {
  const std::array kernels{OVERSPILL_FORMATS(OVERSPILL_MULTIPLY)};
  for (const auto& [encoding, args, threads] : launches) {
    for (U32 warp = 0; warp < round_up(threads, kBlockThreads) / kWarpThreads; ++warp) {
      const element::WarpTask task = element::task_of(args, warp);
      if (task.band.rows > 0) kernels.at(encoding)(task);
    }
  }
}

}  // namespace overspill
