#pragma once

#include <cstddef>
#include <cstdint>

#include "base/workers.h"
#include "kernels/cpu_kernels.h"

namespace overspill {

inline constexpr std::size_t kNf4BlockValues = 64;

// Gives an even `count` of values the codes and the scales that bitsandbytes gives them. The last
// block may be short.
void pack_nf4(const CpuKernels& kernels, Workers& threads, const void* values, DType dtype,
              std::size_t count, std::uint8_t* codes, float* scales);

}  // namespace overspill
