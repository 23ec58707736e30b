#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/workers.h"
#include "kernels/cpu_kernels.h"

namespace overspill {

inline constexpr std::size_t kPackedBlockValues = 64;

// What each code stands for, as a share of its block's scale.
using NibbleLevels = std::array<float, 16>;

// Gives an even `count` of values the codes and the scales that bitsandbytes gives them. The last
// block may be short.
void pack_nibbles(const CpuKernels& kernels, Workers& threads, const NibbleLevels& levels,
                  const void* values, DType dtype, std::size_t count, std::uint8_t* codes,
                  float* scales);

}  // namespace overspill
