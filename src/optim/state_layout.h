#pragma once

#include <algorithm>
#include <cstddef>

#include "base/bytes.h"
#include "base/types.h"
#include "kernels/byte_moments.h"

namespace overspill {

// The front end gives smaller parameters bf16 moments in place of 8-bit ones. They would save few
// pages, and whole groups would divide them unevenly among ranks.
inline constexpr std::size_t kLeastByteMoments = 16384;

// Of one moment. DType::kByte stands for 8-bit moments, which come in whole groups.
constexpr std::size_t moment_bytes_for(std::size_t elements, DType moments_dtype) {
  if (moments_dtype != DType::kByte) return elements * size_of(moments_dtype);
  return ceil_div(elements, element::kMomentGroup) * element::kMomentGroupBytes;
}

// How a parameter's optimizer state is cut into extents. Each holds, for one run of elements, the
// two moments and then what completes the fp32 master, each starting on a page.
struct StateLayout {
  std::size_t elements = 0;
  DType dtype = DType::kFloat32;
  DType moments_dtype = DType::kFloat32;
  std::size_t chunk_elements = 0;  // Its weights are whole pages.

  // For buffers that hold kUpdateBytesPerElement for each of `room` elements. Those have space for
  // half as many again with 8-bit moments, which stop just short of that: their exponents would
  // otherwise start another page, or on a GPU another huge page.
  static constexpr std::size_t chunk_elements_for(std::size_t room, DType moments_dtype) {
    if (moments_dtype != DType::kByte) return room;
    const std::size_t groups = (room + room / 2) / element::kMomentGroupBytes;
    return round_down(groups * element::kMomentGroup, kPageBytes / 2);
  }

  [[nodiscard]] std::size_t chunks() const { return ceil_div(elements, chunk_elements); }
  [[nodiscard]] std::size_t elements_in(std::size_t chunk) const {
    return std::min(chunk_elements, elements - chunk * chunk_elements);
  }
  [[nodiscard]] std::size_t extra_element_bytes() const {
    if (dtype == DType::kFloat32) return 0;
    return dtype == DType::kBFloat16 ? 2 : 4;
  }
  // The size of one moment, which is also the offset of the second.
  [[nodiscard]] std::size_t moment_bytes(std::size_t chunk) const {
    return padded(moment_bytes_for(elements_in(chunk), moments_dtype));
  }
  [[nodiscard]] std::size_t bytes(std::size_t chunk) const {
    return 2 * moment_bytes(chunk) + padded(elements_in(chunk) * extra_element_bytes());
  }

  [[nodiscard]] bool is_encoded(Field field) const {
    return moments_dtype == DType::kByte && (field == Field::kExpAvg || field == Field::kExpAvgSq);
  }

  // Where one chunk's share of a field of the state is within its extent.
  struct Slice {
    std::size_t offset_bytes;
    std::size_t bytes;
  };
  [[nodiscard]] Slice slice_of(Field field, std::size_t chunk) const {
    if (field == Field::kMasterExtra) {
      return {2 * moment_bytes(chunk), elements_in(chunk) * extra_element_bytes()};
    }
    return {field == Field::kExpAvg ? 0 : moment_bytes(chunk),
            moment_bytes_for(elements_in(chunk), moments_dtype)};
  }
};

// A chunk's state, weight and gradient together never take more than this for each element, with
// fp32 moments.
inline constexpr std::size_t kUpdateBytesPerElement = 16;

}  // namespace overspill
