#include "formats/matrix_form.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string>
#include <utility>

#include "overspill/error.h"

namespace overspill {
namespace {

// The kernels count rows and columns in 32 bits.
constexpr std::size_t kLongestSide = std::size_t{1} << 28;

std::size_t sum_of_planes(const MatrixForm::Band& band) {
  return std::accumulate(band.plane_bytes.begin(), band.plane_bytes.end(), std::size_t{0});
}

void lay_out_planes(MatrixForm::Band& band, std::size_t columns) {
  const Encoding& encoding = *band.encoding;
  if ((std::size_t{1} << band.scaling.column_shift) < element::kLeastBlockColumns) {
    throw FormatError("a block of " + std::string(encoding.name) + " needs at least " +
                      std::to_string(element::kLeastBlockColumns) + " columns");
  }
  const element::PlaneLayout layout = encoding.layout(band.rows, columns, band.scaling);
  std::ranges::copy(layout.bytes.values, band.plane_bytes.begin());
  band.cut_rows = layout.cut_rows;
  if (sum_of_planes(band) > UINT32_MAX) throw FormatError("a matrix can have 4 GiB of scales");
}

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
    band.plane_bytes = {band.rows * band.row_scale_bytes};
    if (encoding.layout != nullptr) lay_out_planes(band, columns);
    rows_ += band.rows;
    bytes_ += band.rows * band.row_bytes + sum_of_planes(band);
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
