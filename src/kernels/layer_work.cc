#include "kernels/layer_work.h"

#include <array>
#include <cstddef>
#include <string>

#include "overspill/error.h"

namespace overspill {
namespace {

using element::Chain;
using element::FusedArgs;
using element::FusedRow;
using element::U32;

constexpr U32 kMostVectorLanes = 16;
constexpr U32 kVectorsAtOnce = 4;
constexpr U32 kStepsPerLevel = 16;

// In the order of PyTorch's sum: four vectors at a time, which move up a level every 16 steps.
template <typename Format>
float mean_square(const FusedArgs& args, const FusedRow<Format>& row) {
  const U32 step = kVectorsAtOnce * args.lanes;
  if (args.lanes > kMostVectorLanes || args.width % step != 0) {
    throw Error("a row of " + std::to_string(args.width) + " cannot be summed in that order");
  }
  std::array<std::array<float, std::size_t{kVectorsAtOnce} * kMostVectorLanes>, 4> levels{};
  const auto add = [step](auto& to, const auto& from) {
    for (U32 i = 0; i < step; ++i) to[i] += from[i];
  };
  for (U32 done = 0; done < args.width / step;) {
    for (U32 i = 0; i < step; ++i) levels[0][i] += row.square(done * step + i);
    ++done;
    for (U32 level = 1, count = done; level < levels.size() && count % kStepsPerLevel == 0;
         ++level, count /= kStepsPerLevel) {
      add(levels[level], levels[level - 1]);
      levels[level - 1] = {};
    }
  }
  for (U32 level = 1; level < levels.size(); ++level) add(levels[0], levels[level]);
  float total = 0;
  for (U32 lane = 0; lane < args.lanes; ++lane) {
    float own = 0;
    for (U32 at = lane; at < step; at += args.lanes) own += levels[0][at];
    total += own;
  }
  return total / static_cast<float>(args.width);
}

// The arguments come by value, so that the compiler knows that no store changes them.
template <typename Format>
void run(const FusedArgs args) {
  if (args.chain == Chain::kGate) throw Error("a gate is fused only on a GPU");
  const auto* means = static_cast<const float*>(args.operands[2]);
  for (U32 index = 0; index < args.rows(); ++index) {
    const FusedRow<Format> row(args, index);
    if (args.chain == Chain::kAddScaled) {
      for (U32 i = 0; i < args.width; ++i) row.output[i] = row.scaled_sum(i, args.factor);
      continue;
    }
    if (args.chain == Chain::kRotate) {
      for (U32 i = 0; i < args.width / 2; ++i) row.rotate(i, args.width / 2);
      continue;
    }
    const float mean = means != nullptr ? means[index] : mean_square(args, row);
    const float scale = 1 / element::square_root(mean + args.epsilon);
    for (U32 i = 0; i < args.width; ++i) row.output[i] = row.normalized(args, i, scale);
  }
}

template <typename Format>
void run(std::span<const FusedArgs> chains) {
  for (const FusedArgs& each : chains) run<Format>(each);
}

// These two go through a GPU's threads in turn.
template <typename Format>
void run(const element::AttentionArgs& args) {
  const auto each = [](const auto& phase) {
    for (U32 thread = 0; thread < element::kAttendingThreads; ++thread) phase(thread);
  };
  element::AttentionScratch shared{};
  const U32 heads = args.sequences * args.heads;
  for (U32 block = 0; block < heads * args.stretches; ++block) {
    element::attend<Format>(args, block, shared, each);
  }
  for (U32 block = 0; block < heads; ++block) {
    each([&](U32 thread) { element::join_stretches<Format>(args, block, thread); });
  }
}

template <typename Format>
void run(const element::PortArgs& args) {
  for (U32 block = 0; block <= args.count; ++block) element::pass_ports(args, block, 0, 1);
}

}  // namespace

void run_on_host(DType dtype, const LayerWork& work) {
  const auto in_its_format = [dtype](const auto& args) {
    if (dtype == DType::kBFloat16) return run<element::BFloat16>(args);
    if (dtype == DType::kFloat16) return run<element::Float16>(args);
    run<element::Float32>(args);
  };
  std::visit(in_its_format, work);
}

}  // namespace overspill
