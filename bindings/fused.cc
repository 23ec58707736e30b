// Chains of PyTorch's operators as one kernel each. Memory crosses as addresses.

#include "kernels/fused.h"

#include <nanobind/stl/array.h>

#include <algorithm>
#include <array>
#include <bit>

#include "bindings.h"
#include "overspill/error.h"

namespace overspill::bindings {
namespace {

using element::Chain;
using element::U32;
using element::U64;

// All but the addresses of one call.
struct Fused {
  DType dtype;
  FusedArgs args;
  std::array<std::size_t, 3> offsets;  // In bytes, from each operand's address to its first row.
};

void make_fused(Fused* self, Chain chain, DType dtype, const std::array<U32, 4>& shape,
                const std::array<std::array<U64, 3>, 4>& strides,
                const std::array<std::size_t, 3>& offsets) {
  FusedArgs args{};
  args.chain = chain;
  std::copy_n(shape.begin(), 3, args.sizes);
  args.width = shape[3];
  args.lanes = 1;
  for (std::size_t i = 0; i < strides.size(); ++i) std::ranges::copy(strides[i], args.strides[i]);
  new (self) Fused{dtype, args, offsets};
}

void set_norm(Fused& fused, float epsilon, bool rounds_before_weight, bool has_wide_weight) {
  fused.args.epsilon = epsilon;
  fused.args.rounds_before_weight = rounds_before_weight;
  fused.args.has_wide_weight = has_wide_weight;
}

void set_order(Fused& fused, U32 lanes, bool sums_neighbours) {
  if (!std::has_single_bit(lanes) || lanes > element::kMostLanes) {
    throw Error("squares cannot be summed in " + std::to_string(lanes) + " lanes");
  }
  fused.args.lanes = lanes;
  fused.args.sums_neighbours = sums_neighbours;
}

void run(Model& model, const Fused& fused, std::uintptr_t first, std::uintptr_t second,
         std::uintptr_t third, std::uintptr_t output, Stream stream) {
  FusedArgs args = fused.args;
  const std::array addresses{first, second, third};
  for (std::size_t i = 0; i < addresses.size(); ++i) {
    args.operands[i] = pointer_from(addresses[i] + fused.offsets[i]);
  }
  args.output = pointer_from(output);
  model.decoder().run_fused(fused.dtype, args, stream);
}

}  // namespace

void bind_fused(nb::module_& module, nb::class_<Model> model) {
  nb::enum_<Chain>(module, "Chain")
      .value("NORMALIZE", Chain::kNormalize)
      .value("ROTATE", Chain::kRotate)
      .value("GATE", Chain::kGate);
  nb::class_<Fused>(module, "Fused")
      .def("__init__", make_fused)
      .def("set_norm", set_norm)
      .def("set_order", set_order);
  model.def("run_fused", run, NoGil());
}

}  // namespace overspill::bindings
