// Encodings, and the kernels that work on matrices as they are stored. Memory crosses as addresses.

#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <numeric>
#include <utility>

#include "bindings.h"
#include "device/gpu.h"
#include "kernels/encoded.h"
#include "kernels/nibble_packing.h"
#include "overspill/error.h"

namespace overspill::bindings {
namespace {

using NamedBands = std::vector<std::pair<std::string, std::size_t>>;
// A block's rows and columns, the scales' dtype, the rounding, and whether it is extended.
using Scalings =
    std::vector<std::optional<std::tuple<std::size_t, std::size_t, DType, DType, bool>>>;

// 0 stands for the whole side.
element::U8 shift_for(std::size_t length) {
  if (length == 0) return element::kWholeSide;
  if (!std::has_single_bit(length) || length >> element::kWholeSide != 0)
    throw FormatError("a block cannot have a side of " + std::to_string(length));
  return std::countr_zero(length);
}

void make_form(MatrixForm* self, const NamedBands& named, std::size_t columns,
               std::pair<std::size_t, std::size_t> weave, const Scalings& scalings) {
  std::vector<MatrixForm::Band> bands;
  for (const auto& [name, rows] : named) {
    const Encoding* encoding = find_encoding(name);
    if (encoding == nullptr) throw FormatError("there is no encoding " + name);
    bands.push_back({encoding, rows});
  }
  for (std::size_t i = 0; i < scalings.size(); ++i) {
    const auto& scaling = scalings[i];
    if (!scaling) continue;
    const auto& [rows, width, scales, rounding, is_extended] = *scaling;
    bands.at(i).scaling = {shift_for(rows), shift_for(width), float_type(scales),
                           float_type(rounding), is_extended};
  }
  new (self) MatrixForm(std::move(bands), columns, {weave.first, weave.second});
}

// Of the codes, and of each plane that may follow them.
std::vector<std::size_t> plane_bytes(const MatrixForm& form, std::size_t index) {
  const MatrixForm::Band& band = form.bands().at(index);
  std::vector<std::size_t> bytes{band.rows * band.row_bytes};
  bytes.insert(bytes.end(), band.plane_bytes.begin(), band.plane_bytes.end());
  return bytes;
}

// A matrix of one band can be cut at multiples of this.
std::size_t cut_rows(const MatrixForm& form) {
  return std::lcm(form.grid_rows(), form.bands().at(0).cut_rows);
}

// The form of any one row, if each is a run of bytes and they lie in order.
std::optional<MatrixForm> one_row(const MatrixForm& form) {
  const auto& bands = form.bands();
  if (bands.size() != 1 || bands[0].has_planes() || form.grid_rows() > 1) return std::nullopt;
  return MatrixForm({{bands[0].encoding, 1}}, form.columns(), {});
}

void decode_in_ram(const MatrixForm& form, std::uintptr_t stack, std::size_t first,
                   std::size_t stop, std::uintptr_t outputs, DType dtype) {
  Workers none("decode", 0);
  decode(select_cpu_kernels(), none,
         {form, pointer_from(stack), first, stop, pointer_from(outputs), dtype});
}

void pack_in_ram(const NibbleLevels& levels, std::uintptr_t values, DType dtype, std::size_t count,
                 std::uintptr_t codes, std::uintptr_t scales) {
  Workers none("pack", 0);
  pack_nibbles(select_cpu_kernels(), none, levels, pointer_from(values), dtype, count,
               pointer_from<std::uint8_t>(codes), pointer_from<float>(scales));
}

void decode_rows(Model& model, const MatrixForm& form, std::uintptr_t stack, std::size_t first,
                 std::size_t stop, std::uintptr_t outputs, DType dtype, Stream stream) {
  model.decoder().decode({form, pointer_from(stack), first, stop, pointer_from(outputs), dtype},
                         stream);
}

void decode_matrices(Model& model, const MatrixForm& form,
                     const std::vector<std::uintptr_t>& matrices, std::uintptr_t outputs,
                     DType dtype, Stream stream) {
  std::vector<const void*> addresses(matrices.size());
  std::ranges::transform(matrices, addresses.begin(),
                         [](std::uintptr_t each) { return pointer_from(each); });
  model.decoder().decode(
      {form, nullptr, 0, matrices.size() * form.rows(), pointer_from(outputs), dtype, addresses},
      stream);
}

void multiply_vectors(Model& model, const MatrixForm& form, std::uintptr_t matrix,
                      std::size_t vectors, std::uintptr_t inputs, std::uintptr_t outputs,
                      DType dtype, Stream stream) {
  const std::vector<const void*> addresses(vectors, pointer_from(matrix));
  model.decoder().multiply({form, addresses, pointer_from(inputs), pointer_from(outputs), dtype},
                           stream);
}

// Each has the arguments of `multiply_vectors`, with one stream.
using ProductCall = std::tuple<MatrixForm, std::uintptr_t, std::size_t, std::uintptr_t,
                               std::uintptr_t, DType, Stream>;

void multiply_each(Model& model, const std::vector<ProductCall>& calls) {
  std::deque<std::vector<const void*>> addresses;
  std::vector<MatrixProducts> all;
  all.reserve(calls.size());
  for (const auto& [form, matrix, vectors, inputs, outputs, dtype, stream] : calls) {
    all.push_back({form, addresses.emplace_back(vectors, pointer_from(matrix)),
                   pointer_from(inputs), pointer_from(outputs), dtype});
  }
  model.decoder().multiply(all, std::get<6>(calls.at(0)));
}

void multiply_pairs(Gpu& gpu, const MatrixForm& form, std::uintptr_t matrices,
                    std::size_t offset_bytes, std::size_t pairs, std::size_t pairs_per_input,
                    std::uintptr_t inputs, std::uintptr_t outputs, DType dtype, Stream stream) {
  gpu.multiply_pairs(
      stream, {form, static_cast<const void* const*>(pointer_from(matrices)), offset_bytes, pairs,
               pairs_per_input, pointer_from(inputs), pointer_from(outputs), dtype});
}

void multiply_dense(Gpu& gpu, const MatrixForm& form, std::uintptr_t matrix,
                    std::uintptr_t stored_rows, std::size_t vectors, std::uintptr_t inputs,
                    std::uintptr_t outputs, DType dtype, Stream stream) {
  gpu.multiply_dense(stream, {form, pointer_from(matrix),
                              static_cast<const std::uint32_t*>(pointer_from(stored_rows)), vectors,
                              pointer_from(inputs), pointer_from(outputs), dtype});
}

}  // namespace

void bind_encodings(nb::module_& module, nb::class_<Model> model) {
  nb::class_<Encoding>(module, "Encoding")
      .def_static("all", [] { return std::vector(encodings().begin(), encodings().end()); })
      .def_static("find", find_encoding, nb::rv_policy::reference)
      .def_ro("name", &Encoding::name)
      .def_ro("group_values", &Encoding::group_values);
  nb::class_<MatrixForm>(module, "MatrixForm")
      .def("__init__", make_form, nb::arg(), nb::arg(), nb::arg(), nb::arg() = Scalings())
      .def(nb::init<DType, std::size_t, std::size_t>())
      .def_prop_ro("rows", &MatrixForm::rows)
      .def_prop_ro("columns", &MatrixForm::columns)
      .def_prop_ro("bytes", &MatrixForm::bytes)
      .def_prop_ro("grid_rows", &MatrixForm::grid_rows)
      .def_prop_ro("cut_rows", cut_rows)
      .def("plane_bytes", plane_bytes)
      .def("one_row", one_row)
      .def("decode_in_ram", decode_in_ram, NoGil());
  module.def("pack_nibbles", pack_in_ram, NoGil());
  module.attr("PACKED_BLOCK_VALUES") = kPackedBlockValues;
  const nb::dict levels;
  levels[element::Nf4::kName] = std::to_array(element::kNf4Levels.values);
  levels[element::Fp4::kName] = std::to_array(element::kFp4Levels.values);
  module.attr("NIBBLE_LEVELS") = levels;
  model.def("decode_rows", decode_rows, NoGil())
      .def("decode_matrices", decode_matrices, NoGil())
      .def("multiply_each", multiply_each, NoGil())
      .def("multiply_vectors", multiply_vectors, NoGil());
  // For tests and benchmarks of the kernels alone.
  nb::class_<Gpu>(module, "Gpu")
      .def_static("open", open_cuda_gpu)
      .def("multiply_pairs", multiply_pairs)
      .def("multiply_dense", multiply_dense);
}

}  // namespace overspill::bindings
