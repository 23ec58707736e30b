#include "kernels/encoded.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/bytes.h"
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
constexpr std::size_t kLineValues = 16;

// The stored rows `first` up to `stop` of a matrix, with places that count from `first`.
void add_bands(const MatrixForm& form, const U8* matrix, std::size_t first, std::size_t stop,
               void* outputs, std::vector<BandRows>& to) {
  for (const MatrixForm::Band& band : form.bands()) {
    const std::size_t begin = std::max(first, band.first_row);
    const std::size_t end = std::min(stop, band.first_row + band.rows);
    if (begin >= end) continue;
    const U8* codes = matrix + band.offset;
    const U8* scales = codes + band.rows * band.row_bytes;
    const std::size_t skipped = begin - band.first_row;
    const BandArgs args{
        codes + skipped * band.row_bytes,     scales + skipped * band.row_scale_bytes,
        static_cast<U32>(band.row_bytes),     static_cast<U32>(band.row_scale_bytes),
        static_cast<U32>(begin - first),      static_cast<U32>(end - begin),
        static_cast<U32>(form.columns()),     static_cast<U32>(form.weave().down),
        static_cast<U32>(form.weave().across)};
    to.push_back({*band.encoding, args, outputs});
  }
}

void* after(void* values, DType dtype, std::size_t elements) {
  return static_cast<std::byte*>(values) + elements * size_of(dtype);
}

// Calls `body(band, row)` for all rows of all bands, in tasks of up to `step` rows.
template <typename Band, typename Body>
void for_each_row(Workers& threads, const std::vector<Band>& bands, std::size_t step,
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
    return own.decode(args.codes_of(row), args.scales_of(row), args.columns,
                      static_cast<float*>(to));
  }
  alignas(64) std::array<float, kStretchValues> values;
  for (std::size_t first = 0; first < args.columns; first += kStretchValues) {
    const std::size_t groups = first / encoding.group_values;
    const std::size_t count = std::min(kStretchValues, args.columns - first);
    own.decode(args.codes_of(row) + groups * encoding.group_bytes,
               args.scales_of(row) + groups * encoding.scale_bytes, count, values.data());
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
    add_bands(form, static_cast<const U8*>(rows.stack) + row / form.rows() * form.bytes(), first,
              first + count, after(rows.outputs, rows.dtype, (row - rows.first) * form.columns()),
              bands);
  }
  return bands;
}

std::vector<ProductRows> bands_of(const MatrixProducts& products) {
  const MatrixForm& form = products.form;
  std::vector<ProductRows> all;
  std::vector<BandRows> bands;
  for (std::size_t first = 0, count = 0; first < products.matrices.size(); first += count) {
    count = run_length(products.matrices, first);
    bands.clear();
    add_bands(form, static_cast<const U8*>(products.matrices[first]), 0, form.rows(),
              after(products.outputs, products.dtype, first * form.rows()), bands);
    for (const BandRows& band : bands) all.push_back({band, first, count});
  }
  return all;
}

void decode(const CpuKernels& kernels, Workers& threads, const RowsToDecode& rows) {
  for_each_row(threads, bands_of(rows), indices_per_task(rows.form.columns()),
               [&](const BandRows& band, U32 row) { decode_row(kernels, band, row, rows.dtype); });
}

void multiply(const CpuKernels& kernels, Workers& threads, const MatrixProducts& products) {
  const std::size_t vectors = products.matrices.size();
  const std::size_t rows = products.form.rows();
  const std::size_t columns = products.form.columns();
  // Each input is filled up with zeros, and starts a cache line.
  const std::size_t stride = round_up(columns, element::kSums);
  std::vector<float> memory(vectors * stride + kLineValues);
  float* inputs = memory.data() + kLineValues -
                  reinterpret_cast<std::uintptr_t>(memory.data()) / sizeof(float) % kLineValues;
  for (std::size_t i = 0; i < vectors; ++i) {
    const auto* from = static_cast<const std::byte*>(products.inputs);
    kernels.convert(DType::kFloat32, inputs + i * stride, products.dtype,
                    from + i * columns * size_of(products.dtype), columns);
  }
  std::vector<float> outputs(vectors * rows);
  const std::size_t share = vectors * rows * columns / (kTasksPerThread * (threads.size() + 1));
  const std::size_t step =
      std::max(indices_per_task(columns), std::min(share, kProductTaskValues) / (columns + 1));
  for_each_row(threads, bands_of(products), step, [&](const ProductRows& band, U32 row) {
    const BandArgs& args = band.args;
    const auto multiply_row = kernels.rows[band.encoding.index].multiply;
    for (std::size_t i = band.first_vector; i < band.first_vector + band.vectors; ++i) {
      outputs[i * rows + args.place_of(row)] =
          multiply_row(args.codes_of(row), args.scales_of(row), args.columns, inputs + i * stride);
    }
  });
  kernels.convert(products.dtype, products.outputs, DType::kFloat32, outputs.data(),
                  outputs.size());
}

}  // namespace overspill
