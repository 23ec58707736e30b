#include "kernels/gpu_rows.h"

#include <algorithm>

#include "base/bytes.h"

namespace overspill {
namespace {

using element::U32;
using element::U8;

// The kernel counts the threads of a part in 32 bits. This is more than the longest row takes.
constexpr std::size_t kMostPartThreads = std::size_t{1} << 30;

std::vector<MatrixForm::Band> joined_bands(const MatrixForm& form) {
  std::vector<MatrixForm::Band> bands;
  for (const MatrixForm::Band& band : form.bands()) {
    if (!bands.empty() && bands.back().encoding == band.encoding && !band.has_planes()) {
      bands.back().rows += band.rows;
    } else if (band.rows > 0) {
      bands.push_back(band);
    }
  }
  return bands;
}

}  // namespace

std::vector<DecodeLaunch> launches_for(const RowsToDecode& rows) {
  using element::DecodeArgs;
  std::vector<DecodeLaunch> launches;
  const std::size_t row_threads = ceil_div(rows.form.columns(), element::kThreadValues);
  if (row_threads == 0) return launches;
  const std::size_t most_rows = kMostPartThreads / row_threads;
  for (const BandRows& band : bands_of(rows)) {
    for (std::size_t first = 0; first < band.args.rows; first += most_rows) {
      element::BandArgs args = band.args;
      args.rows = std::min(most_rows, band.args.rows - first);
      const auto blocks =
          static_cast<U32>(ceil_div(args.rows * row_threads, element::kBlockThreads));
      auto launch = std::ranges::find_if(launches, [&](const DecodeLaunch& each) {
        const element::BandArgs& other = each.args.band;
        return each.encoding == band.encoding.index && other.rows == args.rows &&
               other.scaling == args.scaling &&
               std::ranges::equal(other.plane_offsets.values, args.plane_offsets.values) &&
               each.args.count < DecodeArgs::kMostParts;
      });
      if (launch == launches.end()) {
        launch = launches.insert(
            launch, {band.encoding.index, {args, float_type(rows.dtype), 0, blocks, {}}, 0});
      }
      launch->args.parts[launch->args.count++] = {
          args.codes_of(first), args.scales_of(first), band.outputs,
          static_cast<U32>(args.first_row + first), static_cast<U32>(args.skipped_rows + first)};
      launch->threads += std::size_t{blocks} * element::kBlockThreads;
    }
  }
  return launches;
}

std::vector<ProductLaunch> launches_for(const PairProducts& products) {
  const MatrixForm& form = products.form;
  std::vector<ProductLaunch> launches;
  if (products.pairs == 0) return launches;
  for (const MatrixForm::Band& band : joined_bands(form)) {
    const std::size_t offset = products.offset_bytes + band.offset;
    const element::ProductArgs args{
        .band = shape_of_band(form, band),
        .matrices = reinterpret_cast<const U8* const*>(products.matrices),
        .matrix = nullptr,
        .is_dense = false,
        .stored_rows = products.stored_rows,
        .codes_offset = offset,
        .scales_offset = offset + band.rows * band.row_bytes,
        .inputs = static_cast<const U8*>(products.inputs),
        .outputs = static_cast<U8*>(products.outputs),
        .pairs = static_cast<U32>(products.pairs),
        .pairs_per_input = static_cast<U32>(products.pairs_per_input),
        .matrix_rows = static_cast<U32>(form.rows()),
        .type = float_type(products.dtype)};
    const std::size_t warps = products.pairs * ceil_div(band.rows, element::kRowsPerWarp);
    launches.push_back({band.encoding->index, args, warps * element::kWarpThreads});
  }
  return launches;
}

std::vector<ProductLaunch> launches_for(const DenseProducts& products) {
  const auto& [form, matrix, stored_rows, vectors, inputs, outputs, dtype, matrix_at] = products;
  auto launches = launches_for(
      PairProducts{form, matrix_at, 0, vectors, 1, inputs, outputs, dtype, stored_rows});
  for (ProductLaunch& launch : launches) {
    launch.args.is_dense = true;
    launch.args.matrix = static_cast<const U8*>(matrix);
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
