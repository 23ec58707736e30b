#include "kernels/nf4_packing.h"

#include <algorithm>
#include <array>

#include "kernels/spread.h"

namespace overspill {
namespace {

using Block = std::array<float, kNf4BlockValues>;

constexpr float kLeastScale = 1e-38F;

// Returns the scale. Those from `count` on must be zero.
float normalize(Block& block, std::size_t count) {
  element::U32 largest = 0;  // As bits, among which a NaN is the largest.
  for (const float value : block) largest = std::max(largest, element::bits_of(value) << 1 >> 1);
  const float scale = element::float_of(largest);
  const float divisor = std::max(scale, kLeastScale);
  if (count < block.size()) {
    for (float& value : block) value /= divisor;
    return divisor;
  }
  const float inverse = 1 / divisor;
  for (float& value : block) value *= inverse;
  return scale;
}

// A value halfway between two levels gets the lower.
void write_nearest(const Block& block, std::size_t count, std::uint8_t* codes) {
  std::array<float, 15> bounds{};
  for (std::size_t i = 0; i < bounds.size(); ++i)
    bounds[i] = (element::kNf4Levels[i] + element::kNf4Levels[i + 1]) / 2;
  std::array<int, kNf4BlockValues> nearest{};
  for (std::size_t i = 0; i < block.size(); ++i) {
    int code = 15;
    OVERSPILL_UNROLL
    for (const float bound : bounds) code -= block[i] <= bound ? 1 : 0;
    nearest[i] = code;
  }
  for (std::size_t i = 0; i < count / 2; ++i) codes[i] = nearest[2 * i] << 4 | nearest[2 * i + 1];
}

}  // namespace

void pack_nf4(const CpuKernels& kernels, Workers& threads, const void* values, DType dtype,
              std::size_t count, std::uint8_t* codes, float* scales) {
  spread(threads, ceil_div(count, kNf4BlockValues), kNf4BlockValues, [&](std::size_t index) {
    const std::size_t first = index * kNf4BlockValues;
    const std::size_t own = std::min(kNf4BlockValues, count - first);
    Block block{};
    kernels.convert(DType::kFloat32, block.data(), dtype,
                    static_cast<const std::byte*>(values) + first * size_of(dtype), own);
    scales[index] = normalize(block, own);
    write_nearest(block, own, codes + first / 2);
  });
}

}  // namespace overspill
