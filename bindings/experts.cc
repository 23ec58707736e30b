// A layer of routed experts, with PyTorch's part as callbacks. Tensors cross as DLPack capsules.

#include "records/experts.h"

#include <nanobind/ndarray.h>

#include <span>
#include <utility>

#include "bindings.h"
#include "dlpack.h"
#include "overspill/error.h"

namespace overspill::bindings {
namespace {

using Rows = std::span<const std::int64_t>;
using Layouts = std::pair<Layout, Layout>;  // Of one expert's matrices: up, and down.
using HostMatrix = nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Choices = nb::ndarray<const std::int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

nb::object copy_to_numpy(Rows rows) {
  // The copy is the callback's own, so it need not be read-only.
  auto* data = const_cast<std::int64_t*>(rows.data());
  return nb::ndarray<nb::numpy, std::int64_t>(data, {rows.size()}).cast(nb::rv_policy::copy);
}

void* checked_data(const HostMatrix& matrix, std::size_t rows, std::size_t columns, DType dtype) {
  if (matrix.shape(0) != rows || matrix.shape(1) != columns ||
      matrix.itemsize() != size_of(dtype)) {
    throw Error("a layer of experts needs " + std::to_string(rows) + " rows of " +
                std::to_string(columns) + " values, and was given " +
                std::to_string(matrix.shape(0)) + " of " + std::to_string(matrix.shape(1)));
  }
  return matrix.data();
}

HostProducts::Shape shape_of(const Layout& matrix) {
  return {static_cast<std::size_t>(matrix.shape.at(0)),
          static_cast<std::size_t>(matrix.shape.at(1))};
}

HostProducts host_products(const Layouts& layouts, const Choices& choices, const HostMatrix& inputs,
                           const HostMatrix& outputs, nb::handle activate) {
  const DType dtype = layouts.first.dtype;
  const auto up = shape_of(layouts.first);
  const auto down = shape_of(layouts.second);
  const auto call = [=](Rows rows, HostProducts::Values projected) {
    const nb::gil_scoped_acquire gil;
    const auto width = static_cast<std::int64_t>(up.outputs);
    const Layout layout{dtype, {std::ssize(rows), width}, {width, 1}, std::nullopt};
    const auto activated = std::make_shared<HostMatrix>(nb::cast<HostMatrix>(
        activate(copy_to_numpy(rows), to_dlpack(std::move(projected), layout))));
    return HostProducts::Values(activated,
                                checked_data(*activated, rows.size(), down.inputs, dtype));
  };
  return {dtype,
          up,
          down,
          checked_data(inputs, choices.shape(0), up.inputs, dtype),
          checked_data(outputs, choices.size(), down.outputs, dtype),
          call};
}

bool apply_experts(Model& model, std::size_t table, const Layouts& layouts, const Choices& choices,
                   const std::optional<std::pair<HostMatrix, HostMatrix>>& on_host,
                   nb::handle activate, nb::handle compute, Stream stream) {
  const auto call = [&](const ExpertBatch& batch) {
    const nb::gil_scoped_acquire gil;
    nb::list ups;
    nb::list downs;
    for (const Expert& expert : batch.experts) {
      ups.append(to_dlpack(expert.matrices.at(0), layouts.first));
      downs.append(to_dlpack(expert.matrices.at(1), layouts.second));
    }
    compute(copy_to_numpy(batch.rows), batch.row_counts, ups, downs);
  };
  ExpertPass pass{choices.shape(0), {choices.data(), choices.size()}, call};
  if (on_host)
    pass.host = host_products(layouts, choices, on_host->first, on_host->second, activate);
  const nb::gil_scoped_release no_gil;
  return model.decoder().apply_experts(table, pass, stream);
}

}  // namespace

void bind_experts(nb::class_<Model> model) {
  const nb::arg arg;
  model.def("apply_experts", apply_experts, arg, arg, arg, nb::arg().none(), arg, arg, arg);
}

}  // namespace overspill::bindings
