// Encodings, and the kernels that work on matrices as they are stored. Memory crosses as addresses.

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <utility>

#include "bindings.h"
#include "device/gpu.h"
#include "kernels/encoded.h"
#include "overspill/error.h"

namespace overspill::bindings {
namespace {

using NamedBands = std::vector<std::pair<std::string, std::size_t>>;

void make_form(MatrixForm* self, const NamedBands& named, std::size_t columns,
               std::pair<std::size_t, std::size_t> weave) {
  std::vector<MatrixForm::Band> bands;
  for (const auto& [name, rows] : named) {
    const Encoding* encoding = find_encoding(name);
    if (encoding == nullptr) throw FormatError("there is no encoding " + name);
    bands.push_back({encoding, rows});
  }
  new (self) MatrixForm(std::move(bands), columns, {weave.first, weave.second});
}

// Of the codes, and of the scales that are kept apart.
std::pair<std::size_t, std::size_t> row_bytes(const MatrixForm& form, std::size_t band) {
  return {form.bands().at(band).row_bytes, form.bands().at(band).row_scale_bytes};
}

// The form of any one row, if each is a run of bytes and they lie in order.
std::optional<MatrixForm> one_row(const MatrixForm& form) {
  const auto& bands = form.bands();
  if (bands.size() != 1 || bands[0].row_scale_bytes > 0 || form.grid_rows() > 1)
    return std::nullopt;
  return MatrixForm({{bands[0].encoding, 1}}, form.columns(), {});
}

void decode_in_ram(const MatrixForm& form, std::uintptr_t stack, std::size_t first,
                   std::size_t stop, std::uintptr_t outputs, DType dtype) {
  Workers none("decode", 0);
  decode(select_cpu_kernels(), none,
         {form, pointer_from(stack), first, stop, pointer_from(outputs), dtype});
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
      .def_ro("group_values", &Encoding::group_values)
      .def_ro("group_bytes", &Encoding::group_bytes)
      .def_ro("scale_bytes", &Encoding::scale_bytes);
  nb::class_<MatrixForm>(module, "MatrixForm")
      .def("__init__", make_form)
      .def(nb::init<DType, std::size_t, std::size_t>())
      .def_prop_ro("rows", &MatrixForm::rows)
      .def_prop_ro("columns", &MatrixForm::columns)
      .def_prop_ro("bytes", &MatrixForm::bytes)
      .def_prop_ro("grid_rows", &MatrixForm::grid_rows)
      .def("row_bytes", row_bytes)
      .def("one_row", one_row)
      .def("decode_in_ram", decode_in_ram, NoGil());
  model.def("decode_rows", decode_rows, NoGil())
      .def("decode_matrices", decode_matrices, NoGil())
      .def("multiply_vectors", multiply_vectors, NoGil());
  // For tests and benchmarks of the kernels alone.
  nb::class_<Gpu>(module, "Gpu")
      .def_static("open", open_cuda_gpu)
      .def("multiply_pairs", multiply_pairs)
      .def("multiply_dense", multiply_dense);
}

}  // namespace overspill::bindings
