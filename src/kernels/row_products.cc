#include "kernels/row_products.h"

#include <algorithm>

#include "base/bytes.h"
#include "kernels/encoded.h"

namespace overspill {

void PreparedVectors::reset(const MatrixForm& form, DType dtype, std::size_t count) {
  dtype_ = dtype;
  columns_ = form.columns();
  vector_lines_ = round_up(columns_, element::kSums) * sizeof(float) / sizeof(Line);
  lines_.resize(std::max(lines_.size(), count * vector_lines_));
}

void PreparedVectors::prepare(std::size_t index, const void* values) {
  auto* floats = reinterpret_cast<float*>(lines_.data() + index * vector_lines_);
  kernels_->convert(DType::kFloat32, floats, dtype_, values, columns_);
  std::fill(floats + columns_, floats + round_up(columns_, element::kSums), 0.0F);
}

void PreparedVectors::multiply(const MatrixForm& form, const void* matrix, std::size_t first,
                               std::size_t stop, std::span<const VectorUse> uses) const {
  for (const MatrixForm::Band& band : form.bands()) {
    const element::BandArgs args = rows_of_band(form, band, matrix, first, stop);
    for (element::U32 row = 0; row < args.rows; ++row) {
      for (const auto& [index, outputs] : uses) {
        const float sum = kernels_->rows[band.encoding->index].multiply(
            args.codes_of(row), args.scales_of(row), args.columns,
            reinterpret_cast<const float*>(lines_.data() + index * vector_lines_));
        kernels_->convert(dtype_,
                          static_cast<std::byte*>(outputs) + args.place_of(row) * size_of(dtype_),
                          DType::kFloat32, &sum, 1);
      }
    }
  }
}

}  // namespace overspill
