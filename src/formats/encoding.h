#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "base/types.h"
#include "formats/scaled.h"

namespace overspill {

// One way to store a row of values. A row is a whole number of groups.
struct Encoding {
  std::size_t index;  // In `encodings()`, and in each table of kernels.
  std::string_view name;
  std::size_t group_values;
  std::size_t group_bytes;
  std::size_t scale_bytes;  // Of a group, if scales are kept apart from the codes.
  // Null unless it is a scaled format.
  element::PlaneLayout (*layout)(element::U64 rows, element::U64 columns, element::Scaling scaling);
};

std::span<const Encoding> encodings();
// Null if there is none of that name.
const Encoding* find_encoding(std::string_view name);
const Encoding& encoding_of(DType floats);

}  // namespace overspill
