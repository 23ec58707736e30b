#include "device/training_kernels.h"

#include "bindings.h"

namespace overspill::bindings {
namespace {

using Pointer = std::uintptr_t;

void normalize(TrainingKernels& kernels, Stream stream, DType dtype, std::size_t rows,
               std::size_t columns, Pointer logits, Pointer normalizers) {
  kernels.normalize(
      stream, dtype, rows,
      {pointer_from(logits), columns, pointer_from<float>(normalizers), nullptr, nullptr, nullptr});
}

void differentiate(TrainingKernels& kernels, Stream stream, DType dtype, std::size_t rows,
                   std::size_t columns, Pointer logits, Pointer normalizers, Pointer targets,
                   Pointer scales, Pointer gradient) {
  kernels.differentiate(
      stream, dtype, rows,
      {pointer_from(logits), columns, pointer_from<float>(normalizers),
       pointer_from<long long>(targets), pointer_from<float>(scales), pointer_from(gradient)});
}

void gate(TrainingKernels& kernels, Stream stream, DType dtype, bool alternates, float slope,
          float offset, float limit, std::size_t rows, element::U32 width, Pointer inputs,
          Pointer factors, Pointer outputs, Pointer input_gradients, Pointer factor_gradients) {
  kernels.gate(stream, dtype,
               {{alternates, slope, offset, limit},
                rows,
                width,
                pointer_from(inputs),
                pointer_from(factors),
                pointer_from(outputs),
                pointer_from(input_gradients),
                pointer_from(factor_gradients)});
}

}  // namespace

void bind_training_kernels(nb::module_& module) {
  nb::class_<TrainingKernels>(module, "TrainingKernels")
      .def_static("open", open_cuda_training_kernels, NoGil())
      .def("normalize", normalize, NoGil())
      .def("differentiate", differentiate, NoGil())
      .def("gate", gate, NoGil());
  module.attr("GATE_PIECE") = element::kGatePiece;
}

}  // namespace overspill::bindings
