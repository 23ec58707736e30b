#include "kernels/row_products.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "kernels/encoded.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// Values on their way from 16 bits. A multiple of every run and of the running sums.
constexpr std::size_t kPreparedAtOnce = 1024;

// The rows that this thread has last begun to fetch.
thread_local const void* fetched = nullptr;

void fetch_once(const RowKernels& kernels, const element::BandArgs& rows) {
  if (std::exchange(fetched, rows.codes) != rows.codes) kernels.fetch(rows);
}

}  // namespace

void PreparedVectors::reset(const MatrixForm& form, DType dtype, std::size_t count) {
  dtype_ = dtype;
  columns_ = form.columns();
  layouts_ = {};
  vector_lines_ = round_up(columns_, element::kValueSums) * sizeof(float) / sizeof(Line);
  std::size_t lines = 0;
  for (const MatrixForm::Band& band : form.bands()) {
    const RowKernels& own = kernels_->rows[band.encoding->index];
    Layout& layout = layouts_.at(static_cast<std::size_t>(own.layout));
    if (layout.kernels != nullptr) continue;
    layout = {&own, lines};
    lines += count * vector_lines_;
  }
  lines_.resize(std::max(lines_.size(), lines));
}

void PreparedVectors::prepare(std::size_t index, const void* values) {
  alignas(Line) std::array<float, kPreparedAtOnce> floats;
  for (std::size_t first = 0; first < columns_; first += floats.size()) {
    const std::size_t count = std::min(floats.size(), columns_ - first);
    kernels_->convert(DType::kFloat32, floats.data(), dtype_,
                      static_cast<const std::byte*>(values) + first * size_of(dtype_), count);
    const std::size_t line = index * vector_lines_ + first * sizeof(float) / sizeof(Line);
    for (const auto& [own, first_line] : layouts_) {
      if (own == nullptr) continue;
      own->prepare(floats.data(), count, float_type(dtype_), &lines_[first_line + line]);
    }
  }
}

void PreparedVectors::fetch(const MatrixForm& form, const void* matrix, std::size_t first,
                            std::size_t stop) const {
  for (const MatrixForm::Band& band : form.bands()) {
    const element::BandArgs args = rows_of_band(form, band, matrix, first, stop);
    if (args.rows > 0) return fetch_once(kernels_->rows[band.encoding->index], args);
  }
}

void PreparedVectors::multiply(const MatrixForm& form, const void* matrix, std::size_t first,
                               std::size_t stop, std::span<const VectorUse> uses,
                               bool goes_on) const {
  for (const MatrixForm::Band& band : form.bands()) {
    const element::BandArgs args = rows_of_band(form, band, matrix, first, stop);
    if (args.rows == 0) continue;
    const RowKernels& own = kernels_->rows[band.encoding->index];
    const Layout& layout = layouts_.at(static_cast<std::size_t>(own.layout));
    if (layout.kernels == nullptr || form.columns() != columns_) {
      throw Error("these vectors were prepared for another form of matrix");
    }
    fetch_once(own, args);
    const bool fetches_ahead = goes_on && stop < band.first_row + band.rows;
    fetched = fetches_ahead ? args.codes_of(args.rows) : nullptr;
    std::array<RowVector, kMostRowVectors> vectors;
    for (std::size_t done = 0; done < uses.size(); done += vectors.size()) {
      const std::size_t count = std::min(vectors.size(), uses.size() - done);
      for (std::size_t i = 0; i < count; ++i) {
        const auto [index, outputs] = uses[done + i];
        vectors[i] = {lines_.data() + layout.first_line + index * vector_lines_, outputs};
      }
      own.multiply(args, fetches_ahead, float_type(dtype_), vectors.data(), count);
    }
  }
}

}  // namespace overspill
