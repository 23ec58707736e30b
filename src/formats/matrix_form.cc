#include "formats/matrix_form.h"

#include <algorithm>
#include <string>
#include <utility>

#include "overspill/error.h"

namespace overspill {
namespace {

// The kernels count rows and columns in 32 bits.
constexpr std::size_t kLongestSide = std::size_t{1} << 28;

}  // namespace

MatrixForm::MatrixForm(std::vector<Band> bands, std::size_t columns, Weave weave)
    : bands_(std::move(bands)), columns_(columns), weave_(weave) {
  for (Band& band : bands_) {
    const Encoding& encoding = *band.encoding;
    if (columns % encoding.group_values != 0) {
      throw FormatError("a row of " + std::to_string(columns) + " values cannot be " +
                        std::string(encoding.name) + ", whose groups have " +
                        std::to_string(encoding.group_values));
    }
    if (columns > kLongestSide || band.rows > kLongestSide - rows_) {
      throw FormatError("a matrix can have at most " + std::to_string(kLongestSide) +
                        " rows or columns");
    }
    band.first_row = rows_;
    band.offset = bytes_;
    band.row_bytes = columns / encoding.group_values * encoding.group_bytes;
    band.row_scale_bytes = columns / encoding.group_values * encoding.scale_bytes;
    rows_ += band.rows;
    bytes_ += band.rows * (band.row_bytes + band.row_scale_bytes);
  }
  const auto [least, most] = std::minmax(weave.down, weave.across);
  if (least == 0 || most > kLongestSide || rows_ % (least * most) != 0) {
    throw FormatError(std::to_string(rows_) + " rows do not make grids of " +
                      std::to_string(weave.down) + " by " + std::to_string(weave.across));
  }
}

MatrixForm::MatrixForm(DType floats, std::size_t rows, std::size_t columns)
    : MatrixForm({{&encoding_of(floats), rows}}, columns, {}) {}

}  // namespace overspill
