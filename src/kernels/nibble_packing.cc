#include "kernels/nibble_packing.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "kernels/spread.h"

namespace overspill {
namespace {

using Block = std::array<float, kPackedBlockValues>;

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

struct Ladder {
  std::array<std::uint8_t, 16> codes{};  // From the lowest level up.
  std::array<float, 15> bounds{};

  explicit Ladder(const NibbleLevels& levels) {
    std::iota(codes.begin(), codes.end(), 0);
    std::ranges::sort(codes, {}, [&](std::uint8_t code) { return std::pair(levels[code], code); });
    for (std::size_t i = 0; i < bounds.size(); ++i)
      bounds[i] = (levels[codes[i]] + levels[codes[i + 1]]) / 2;
  }
};

// A value halfway between two levels gets the lower.
void write_nearest(const Ladder& ladder, const Block& block, std::size_t count,
                   std::uint8_t* codes) {
  std::array<int, kPackedBlockValues> nearest{};
  for (std::size_t i = 0; i < block.size(); ++i) {
    int rung = 15;
    OVERSPILL_UNROLL
    for (const float bound : ladder.bounds) rung -= block[i] <= bound ? 1 : 0;
    nearest[i] = rung;
  }
  for (std::size_t i = 0; i < count / 2; ++i)
    codes[i] = ladder.codes[nearest[2 * i]] << 4 | ladder.codes[nearest[2 * i + 1]];
}

}  // namespace

void pack_nibbles(const CpuKernels& kernels, Workers& threads, const NibbleLevels& levels,
                  const void* values, DType dtype, std::size_t count, std::uint8_t* codes,
                  float* scales) {
  const Ladder ladder(levels);
  spread(threads, ceil_div(count, kPackedBlockValues), kPackedBlockValues, [&](std::size_t index) {
    const std::size_t first = index * kPackedBlockValues;
    const std::size_t own = std::min(kPackedBlockValues, count - first);
    Block block{};
    kernels.convert(DType::kFloat32, block.data(), dtype,
                    static_cast<const std::byte*>(values) + first * size_of(dtype), own);
    scales[index] = normalize(block, own);
    write_nearest(ladder, block, own, codes + first / 2);
  });
}

}  // namespace overspill
