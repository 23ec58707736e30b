#include "kernels/encoded.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/bytes.h"
#include "kernels/row_products.h"
#include "kernels/spread.h"
#include "overspill/error.h"

namespace overspill {
namespace {

using element::BandArgs;
using element::U32;
using element::U8;

// Values on their way to 16 bits. A multiple of every group.
constexpr std::size_t kStretchValues = 2048;
// A thread that takes this many in a row finds most of them fetched ahead.
constexpr std::size_t kProductTaskValues = kMiB / 2;
constexpr std::size_t kTasksPerThread = 8;

// The stored rows `first` up to `stop` of a matrix, with places that count from `first`.
void add_bands(const MatrixForm& form, const void* matrix, std::size_t first, std::size_t stop,
               void* outputs, std::vector<BandRows>& to) {
  for (const MatrixForm::Band& band : form.bands()) {
    BandArgs args = rows_of_band(form, band, matrix, first, stop);
    args.first_row -= first;
    if (args.rows > 0) to.push_back({*band.encoding, args, outputs});
  }
}

void* after(void* values, DType dtype, std::size_t elements) {
  return static_cast<std::byte*>(values) + elements * size_of(dtype);
}

const void* after(const void* values, DType dtype, std::size_t elements) {
  return static_cast<const std::byte*>(values) + elements * size_of(dtype);
}

// Calls `body(band, row)` for all rows of all bands, in tasks of up to `step` rows.
template <typename Body>
void for_each_row(Workers& threads, const std::vector<BandRows>& bands, std::size_t step,
                  const Body& body) {
  std::vector<std::size_t> ends;  // Of each band's tasks.
  ends.reserve(bands.size());
  std::size_t tasks = 0;
  for (const BandRows& band : bands) ends.push_back(tasks += ceil_div(band.args.rows, step));
  run_tasks(threads, tasks, [&](std::size_t task) {
    const std::size_t index = std::ranges::upper_bound(ends, task) - ends.begin();
    const std::size_t first = (task - (index == 0 ? 0 : ends[index - 1])) * step;
    const std::size_t stop = std::min<std::size_t>(first + step, bands[index].args.rows);
    for (std::size_t row = first; row < stop; ++row) body(bands[index], static_cast<U32>(row));
  });
}

void decode_row(const CpuKernels& kernels, const BandRows& band, U32 row, DType dtype) {
  const auto& [encoding, args, outputs] = band;
  const RowKernels& own = kernels.rows[encoding.index];
  void* to = after(outputs, dtype, std::size_t{args.place_of(row)} * args.columns);
  if (dtype == DType::kFloat32) {
    return own.decode(args, row, 0, args.columns, static_cast<float*>(to));
  }
  alignas(64) std::array<float, kStretchValues> values;
  for (std::size_t first = 0; first < args.columns; first += kStretchValues) {
    const std::size_t count = std::min(kStretchValues, args.columns - first);
    own.decode(args, row, first, count, values.data());
    kernels.convert(dtype, after(to, dtype, first), DType::kFloat32, values.data(), count);
  }
}

// How many vectors from this one on have the same matrix.
std::size_t run_length(std::span<const void* const> matrices, std::size_t first) {
  std::size_t stop = first + 1;
  while (stop < matrices.size() && matrices[stop] == matrices[first]) ++stop;
  return stop - first;
}

}  // namespace

BandArgs shape_of_band(const MatrixForm& form, const MatrixForm::Band& band) {
  BandArgs args{.codes = nullptr,
                .scales = nullptr,
                .row_bytes = static_cast<U32>(band.row_bytes),
                .row_scale_bytes = static_cast<U32>(band.row_scale_bytes),
                .first_row = static_cast<U32>(band.first_row),
                .rows = static_cast<U32>(band.rows),
                .columns = static_cast<U32>(form.columns()),
                .weave_down = static_cast<U32>(form.weave().down),
                .weave_across = static_cast<U32>(form.weave().across),
                .skipped_rows = 0,
                .scaling = band.scaling,
                .plane_offsets = {}};
  for (std::size_t i = 1; i < element::kMostPlanes; ++i)
    args.plane_offsets[i] = args.plane_offsets[i - 1] + band.plane_bytes.at(i - 1);
  return args;
}

BandArgs rows_of_band(const MatrixForm& form, const MatrixForm::Band& band, const void* matrix,
                      std::size_t first, std::size_t stop) {
  const std::size_t begin = std::clamp(first, band.first_row, band.first_row + band.rows);
  const std::size_t end = std::clamp(stop, begin, band.first_row + band.rows);
  const U8* codes = static_cast<const U8*>(matrix) + band.offset;
  const U8* scales = codes + band.rows * band.row_bytes;
  const std::size_t skipped = begin - band.first_row;
  BandArgs args = shape_of_band(form, band);
  args.codes = codes + skipped * band.row_bytes;
  args.scales = scales + skipped * band.row_scale_bytes;
  args.first_row = begin;
  args.rows = end - begin;
  args.skipped_rows = skipped;
  return args;
}

std::vector<BandRows> bands_of(const RowsToDecode& rows) {
  const MatrixForm& form = rows.form;
  const std::size_t grid = form.grid_rows();
  if (rows.first % grid != 0 || rows.stop % grid != 0) {
    throw Error("these rows can only be decoded " + std::to_string(grid) + " at a time");
  }
  std::vector<BandRows> bands;
  for (std::size_t row = rows.first, count = 0; row < rows.stop; row += count) {
    const std::size_t first = row % form.rows();
    count = std::min(form.rows() - first, rows.stop - row);
    const std::size_t index = row / form.rows();
    const void* matrix = rows.matrices.empty()
                             ? static_cast<const U8*>(rows.stack) + index * form.bytes()
                             : rows.matrices[index];
    add_bands(form, matrix, first, first + count,
              after(rows.outputs, rows.dtype, (row - rows.first) * form.columns()), bands);
  }
  return bands;
}

std::vector<DenseProducts> runs_of(const MatrixProducts& products) {
  const auto& [form, matrices, inputs, outputs, dtype] = products;
  std::vector<DenseProducts> runs;
  for (std::size_t first = 0; first < matrices.size(); first += runs.back().vectors) {
    runs.push_back({form, matrices[first], nullptr, run_length(matrices, first),
                    after(inputs, dtype, first * form.columns()),
                    after(outputs, dtype, first * form.rows()), dtype});
  }
  return runs;
}

void decode(const CpuKernels& kernels, Workers& threads, const RowsToDecode& rows) {
  for_each_row(threads, bands_of(rows), indices_per_task(rows.form.columns()),
               [&](const BandRows& band, U32 row) { decode_row(kernels, band, row, rows.dtype); });
}

void multiply(const CpuKernels& kernels, Workers& threads, const MatrixProducts& products) {
  const std::size_t vectors = products.matrices.size();
  const std::size_t rows = products.form.rows();
  const std::size_t columns = products.form.columns();
  PreparedVectors prepared(kernels);
  prepared.reset(products.form, products.dtype, vectors);
  std::vector<VectorUse> uses(vectors);
  spread(threads, vectors, columns, [&](std::size_t i) {
    prepared.prepare(i, after(products.inputs, products.dtype, i * columns));
    uses[i] = {i, after(products.outputs, products.dtype, i * rows)};
  });
  std::vector<std::span<const VectorUse>> runs;
  for (std::size_t first = 0; first < vectors; first += runs.back().size()) {
    runs.emplace_back(&uses[first], run_length(products.matrices, first));
  }
  const std::size_t share = runs.size() * rows * columns / (kTasksPerThread * (threads.size() + 1));
  const std::size_t step = round_up(
      std::max(indices_per_task(columns), std::min(share, kProductTaskValues) / (columns + 1)),
      kRowsPerTile);
  const std::size_t tasks_per_run = ceil_div(rows, step);
  run_tasks(threads, runs.size() * tasks_per_run, [&](std::size_t task) {
    const std::span<const VectorUse> run = runs[task / tasks_per_run];
    const std::size_t first = task % tasks_per_run * step;
    prepared.multiply(products.form, products.matrices[run[0].index], first, first + step, run);
  });
}

}  // namespace overspill
