// A layer of routed experts, with PyTorch's part as callbacks. Values cross as DLPack capsules.

#include "records/experts.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include <span>
#include <tuple>
#include <utility>
#include <variant>

#include "bindings.h"
#include "dlpack.h"
#include "overspill/error.h"

namespace overspill::bindings {
namespace {

using Rows = std::span<const std::int64_t>;
using HostMatrix = nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Choices = nb::ndarray<const std::int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// The inputs, the outputs, their dtype, and the most rows for each expert.
using OnHost = std::tuple<HostMatrix, HostMatrix, DType, std::size_t>;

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

HostProducts host_products(const MatrixForm& up, const MatrixForm& down, const Choices& choices,
                           const OnHost& on_host, nb::handle activate) {
  const auto& [inputs, outputs, dtype, most_rows] = on_host;
  const auto call = [&up, &down, dtype = dtype, activate](Rows rows,
                                                          HostProducts::Values projected) {
    const nb::gil_scoped_acquire gil;
    const auto width = static_cast<std::int64_t>(up.rows());
    const Layout layout{dtype, {std::ssize(rows), width}, {width, 1}, std::nullopt};
    const auto activated = std::make_shared<HostMatrix>(nb::cast<HostMatrix>(
        activate(copy_to_numpy(rows), to_dlpack(std::move(projected), layout))));
    return HostProducts::Values(activated,
                                checked_data(*activated, rows.size(), down.columns(), dtype));
  };
  return {up,
          down,
          dtype,
          most_rows,
          checked_data(inputs, choices.shape(0), up.columns(), dtype),
          checked_data(outputs, choices.size(), down.rows(), dtype),
          call};
}

// The experts are a table's, or else so many in two leased stacks. With no stacks, `compute` gets
// no matrices, and must fetch them itself.
using Leased = std::pair<std::size_t, std::optional<std::pair<Memory, Memory>>>;

bool apply_experts(Model& model, const std::variant<std::size_t, Leased>& experts,
                   const MatrixForm& up, const MatrixForm& down, const Choices& choices,
                   const std::optional<OnHost>& on_host, nb::handle activate, nb::handle compute,
                   Stream stream) {
  const auto call = [&](const ExpertBatch& batch) {
    const nb::gil_scoped_acquire gil;
    std::vector<std::size_t> indices;
    std::vector<Memory> ups;
    std::vector<Memory> downs;
    for (const Expert& expert : batch.experts) {
      indices.push_back(expert.index);
      if (expert.matrices.empty()) continue;
      ups.push_back({expert.matrices.at(0)});
      downs.push_back({expert.matrices.at(1)});
    }
    compute(copy_to_numpy(batch.rows), batch.row_counts, indices, std::move(ups), std::move(downs));
  };
  ExpertPass pass{choices.shape(0), {choices.data(), choices.size()}, call};
  if (on_host) pass.host.emplace(host_products(up, down, choices, *on_host, activate));
  const nb::gil_scoped_release no_gil;
  if (const auto* table = std::get_if<std::size_t>(&experts)) {
    return model.decoder().apply_experts(*table, pass, stream);
  }
  const auto& [count, stacks] = std::get<Leased>(experts);
  ExpertStacks all{count, {}};
  if (stacks) all.stacks = {{stacks->first.data, up.bytes()}, {stacks->second.data, down.bytes()}};
  if (!stacks) pass.host.reset();
  model.decoder().apply_experts(all, pass);
  return true;
}

void multiply_chosen_at(Model& model, const MatrixForm& form, std::uintptr_t stack,
                        std::size_t experts, std::uintptr_t choices, std::size_t rows,
                        std::size_t tokens, std::uintptr_t inputs, std::uintptr_t outputs,
                        DType dtype) {
  model.decoder().multiply_chosen({form,
                                   pointer_from<std::byte>(stack),
                                   experts,
                                   {pointer_from<std::int64_t>(choices), rows},
                                   tokens,
                                   pointer_from<std::byte>(inputs),
                                   pointer_from<std::byte>(outputs),
                                   dtype});
}

}  // namespace

void bind_experts(nb::class_<Model> model) {
  const nb::arg arg;
  model.def("multiply_chosen", multiply_chosen_at, NoGil());
  model.def("apply_experts", apply_experts, arg, arg, arg, arg, nb::arg().none(), arg, arg, arg);
}

}  // namespace overspill::bindings
