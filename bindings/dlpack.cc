#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <utility>

namespace overspill::bindings {
namespace {

namespace nb = nanobind;

constexpr const char* kUnconsumed = "dltensor";

// DLPack's DLManagedTensor.
struct Managed {
  nb::dlpack::dltensor tensor;
  void* context = nullptr;
  void (*deleter)(Managed*) = nullptr;
};

struct Export {
  Managed managed;
  std::shared_ptr<void> memory;
  Layout layout;
};

}  // namespace

nb::object to_dlpack(std::shared_ptr<void> memory, const Layout& layout) {
  auto owner = std::make_unique<Export>(Export{{}, std::move(memory), layout});
  using Code = nb::dlpack::dtype_code;
  const Code floats = layout.dtype == DType::kBFloat16 ? Code::Bfloat : Code::Float;
  const Code code = layout.dtype == DType::kByte ? Code::UInt : floats;
  nb::dlpack::dltensor& tensor = owner->managed.tensor;
  tensor.data = owner->memory.get();
  tensor.device = {layout.gpu ? nb::device::cuda::value : nb::device::cpu::value,
                   layout.gpu.value_or(0)};
  tensor.ndim = static_cast<std::int32_t>(layout.shape.size());
  tensor.dtype = {static_cast<std::uint8_t>(code),
                  static_cast<std::uint8_t>(8 * size_of(layout.dtype)), 1};
  tensor.shape = owner->layout.shape.data();
  tensor.strides = owner->layout.strides.data();
  owner->managed.context = owner.get();
  owner->managed.deleter = [](Managed* managed) { delete static_cast<Export*>(managed->context); };

  // A consumer renames the capsule, and takes over the duty to call the deleter.
  PyObject* capsule = PyCapsule_New(&owner->managed, kUnconsumed, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kUnconsumed) == 0) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(self, kUnconsumed));
    managed->deleter(managed);
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = owner.release();
  return nb::steal(capsule);
}

}  // namespace overspill::bindings
