#include "device/loss_kernels.h"

#include "bindings.h"

namespace overspill::bindings {
namespace {

using Pointer = std::uintptr_t;

void normalize(LossKernels& kernels, Stream stream, DType dtype, std::size_t rows,
               std::size_t columns, Pointer logits, Pointer normalizers) {
  kernels.normalize(
      stream, dtype, rows,
      {pointer_from(logits), columns, pointer_from<float>(normalizers), nullptr, nullptr, nullptr});
}

void differentiate(LossKernels& kernels, Stream stream, DType dtype, std::size_t rows,
                   std::size_t columns, Pointer logits, Pointer normalizers, Pointer targets,
                   Pointer scales, Pointer gradient) {
  kernels.differentiate(
      stream, dtype, rows,
      {pointer_from(logits), columns, pointer_from<float>(normalizers),
       pointer_from<long long>(targets), pointer_from<float>(scales), pointer_from(gradient)});
}

}  // namespace

void bind_loss_kernels(nb::module_& module) {
  nb::class_<LossKernels>(module, "LossKernels")
      .def_static("open", open_cuda_loss_kernels, NoGil())
      .def("normalize", normalize, NoGil())
      .def("differentiate", differentiate, NoGil());
}

}  // namespace overspill::bindings
