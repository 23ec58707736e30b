#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "formats/encoding.h"

namespace overspill {

// How the bytes of one matrix are laid out: as bands of rows, each of which has its codes and then
// any scales that are kept apart.
class MatrixForm {
 public:
  struct Band {
    const Encoding* encoding = nullptr;
    std::size_t rows = 0;
    element::Scaling scaling{};  // Of a scaled format.
    // Set by the form.
    std::size_t first_row = 0;
    std::size_t offset = 0;
    std::size_t row_bytes = 0;
    std::size_t row_scale_bytes = 0;  // If each row has its own, and they are one plane.
    std::array<std::size_t, element::kMostPlanes> plane_bytes{};  // Of all that follow the codes.
    std::size_t cut_rows = 1;                                     // See PlaneLayout.

    [[nodiscard]] bool has_planes() const {
      return row_scale_bytes > 0 || encoding->layout != nullptr;
    }

    bool operator==(const Band&) const = default;
  };
  // Each run of `down * across` stored rows is such a grid, and the matrix has its transpose.
  struct Weave {
    std::size_t down = 1;
    std::size_t across = 1;

    bool operator==(const Weave&) const = default;
  };

  // Throws FormatError if the rows do not divide into groups or weaves, or are absurdly many, or
  // if blocks are too narrow.
  MatrixForm(std::vector<Band> bands, std::size_t columns, Weave weave);
  MatrixForm(DType floats, std::size_t rows, std::size_t columns);

  bool operator==(const MatrixForm&) const = default;

  [[nodiscard]] const std::vector<Band>& bands() const { return bands_; }
  [[nodiscard]] Weave weave() const { return weave_; }
  [[nodiscard]] std::size_t grid_rows() const { return weave_.down * weave_.across; }
  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::size_t columns() const { return columns_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::vector<Band> bands_;
  std::size_t columns_;
  Weave weave_;
  std::size_t rows_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace overspill
