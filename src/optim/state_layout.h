#pragma once

#include <algorithm>
#include <cstddef>

#include "base/bytes.h"
#include "base/types.h"

namespace overspill {

// How a parameter's optimizer state is cut into extents. Each holds, for one run of elements, the
// two moments and then what completes the fp32 master, each starting on a page.
struct StateLayout {
  std::size_t elements = 0;
  DType dtype = DType::kFloat32;
  DType moments_dtype = DType::kFloat32;
  std::size_t chunk_elements = 0;  // A multiple of the page size.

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
    return padded(elements_in(chunk) * size_of(moments_dtype));
  }
  [[nodiscard]] std::size_t bytes(std::size_t chunk) const {
    return 2 * moment_bytes(chunk) + padded(elements_in(chunk) * extra_element_bytes());
  }

  // Where one chunk's share of a field is within its extent, and how long an element is.
  struct Slice {
    std::size_t offset_bytes;
    std::size_t element_bytes;
  };
  [[nodiscard]] Slice slice_of(Field field, std::size_t chunk) const {
    if (field == Field::kWeight) return {chunk * chunk_elements * size_of(dtype), size_of(dtype)};
    if (field == Field::kMasterExtra) return {2 * moment_bytes(chunk), extra_element_bytes()};
    return {field == Field::kExpAvg ? 0 : moment_bytes(chunk), size_of(moments_dtype)};
  }
};

// A chunk's state, weight and gradient together never take more than this for each element.
inline constexpr std::size_t kUpdateBytesPerElement = 16;

}  // namespace overspill
