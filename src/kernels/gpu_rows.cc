#include "kernels/gpu_rows.h"

namespace overspill {
namespace {

RowLaunch launch_for(const BandRows& band, const MatrixForm& form, const void* inputs,
                     std::size_t vectors, DType dtype) {
  const element::RowArgs args{band.args,
                              inputs,
                              band.outputs,
                              static_cast<element::U32>(vectors),
                              static_cast<element::U32>(form.rows()),
                              static_cast<element::VectorType>(dtype)};
  return {band.encoding.index, args, vectors * band.args.rows * element::GpuLanes::kStep};
}

}  // namespace

std::vector<RowLaunch> launches_for(const RowsToDecode& rows) {
  std::vector<RowLaunch> launches;
  for (const BandRows& band : bands_of(rows)) {
    launches.push_back(launch_for(band, rows.form, nullptr, 1, rows.dtype));
  }
  return launches;
}

std::vector<RowLaunch> launches_for(const MatrixProducts& products) {
  const std::size_t input_bytes = products.form.columns() * size_of(products.dtype);
  std::vector<RowLaunch> launches;
  for (const ProductRows& band : bands_of(products)) {
    const auto* inputs =
        static_cast<const std::byte*>(products.inputs) + band.first_vector * input_bytes;
    launches.push_back(launch_for(band, products.form, inputs, band.vectors, products.dtype));
  }
  return launches;
}

}  // namespace overspill
