#include "kernels/gpu_rows.h"

namespace overspill {
namespace {

using element::U32;
using element::U8;

std::vector<MatrixForm::Band> joined_bands(const MatrixForm& form) {
  std::vector<MatrixForm::Band> bands;
  for (const MatrixForm::Band& band : form.bands()) {
    if (!bands.empty() && bands.back().encoding == band.encoding && band.row_scale_bytes == 0) {
      bands.back().rows += band.rows;
    } else if (band.rows > 0) {
      bands.push_back(band);
    }
  }
  return bands;
}

}  // namespace

std::vector<RowLaunch> launches_for(const RowsToDecode& rows) {
  std::vector<RowLaunch> launches;
  for (const auto& [encoding, band, outputs] : bands_of(rows)) {
    const element::RowArgs args{band, nullptr, outputs,
                                1,    0,       static_cast<element::VectorType>(rows.dtype)};
    launches.push_back({encoding.index, args, std::size_t{band.rows} * element::GpuLanes::kStep});
  }
  return launches;
}

std::vector<ProductLaunch> launches_for(const PairProducts& products) {
  const MatrixForm& form = products.form;
  std::vector<ProductLaunch> launches;
  if (products.pairs == 0) return launches;
  for (const MatrixForm::Band& band : joined_bands(form)) {
    const element::BandArgs shape{nullptr,
                                  nullptr,
                                  static_cast<U32>(band.row_bytes),
                                  static_cast<U32>(band.row_scale_bytes),
                                  static_cast<U32>(band.first_row),
                                  static_cast<U32>(band.rows),
                                  static_cast<U32>(form.columns()),
                                  static_cast<U32>(form.weave().down),
                                  static_cast<U32>(form.weave().across)};
    const std::size_t offset = products.offset_bytes + band.offset;
    const element::ProductArgs args{
        {shape, products.inputs, products.outputs, static_cast<U32>(products.pairs),
         static_cast<U32>(form.rows()), static_cast<element::VectorType>(products.dtype)},
        reinterpret_cast<const U8* const*>(products.matrices),
        nullptr,
        nullptr,
        offset,
        offset + band.rows * band.row_bytes,
        static_cast<U32>(products.pairs_per_input)};
    launches.push_back(
        {band.encoding->index, args, products.pairs * band.rows * element::GpuLanes::kStep});
  }
  return launches;
}

std::vector<ProductLaunch> launches_for(const DenseProducts& products) {
  const auto& [form, matrix, stored_rows, vectors, inputs, outputs, dtype] = products;
  auto launches = launches_for(PairProducts{form, nullptr, 0, vectors, 1, inputs, outputs, dtype});
  for (ProductLaunch& launch : launches) {
    launch.args.matrix = static_cast<const U8*>(matrix);
    launch.args.stored_rows = stored_rows;
  }
  return launches;
}

std::vector<ProductLaunch> launches_for(const MatrixProducts& products) {
  std::vector<ProductLaunch> launches;
  for (const DenseProducts& run : runs_of(products)) {
    for (const ProductLaunch& launch : launches_for(run)) launches.push_back(launch);
  }
  return launches;
}

}  // namespace overspill
