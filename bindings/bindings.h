#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "engine/engine.h"

namespace overspill::bindings {

namespace nb = nanobind;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

template <typename T = void>
T* pointer_from(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): from data_ptr().
}

// A lease, a record or a snapshot.
struct Memory {
  std::shared_ptr<void> data;
};

void bind_decoding(nb::module_& module, nb::class_<Engine> engine);
void bind_checkpoints(nb::module_& module, nb::class_<Engine> engine);
void bind_checksums(nb::module_& module);
void bind_drafts(nb::module_& module);
void bind_experts(nb::class_<Engine> engine);
void bind_loss_kernels(nb::module_& module);
void bind_placement(nb::module_& module);
void bind_planning(nb::module_& module);

}  // namespace overspill::bindings
