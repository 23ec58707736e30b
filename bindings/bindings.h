#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "engine/model.h"

namespace overspill::bindings {

namespace nb = nanobind;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

template <typename T = void>
T* pointer_from(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): from data_ptr().
}

// Makes a method of one of a model's parts into a function of the model.
template <typename Part, typename Result, typename... Arguments>
auto of(Part& (Model::*part)() const, Result (Part::*method)(Arguments...)) {
  return
      [=](Model& model, Arguments... arguments) { return ((model.*part)().*method)(arguments...); };
}

template <typename Part, typename Result, typename... Arguments>
auto of(Part& (Model::*part)() const, Result (Part::*method)(Arguments...) const) {
  return
      [=](Model& model, Arguments... arguments) { return ((model.*part)().*method)(arguments...); };
}

// A lease, a record or a snapshot.
struct Memory {
  std::shared_ptr<void> data;
};

void bind_pool(nb::module_& module);
nb::class_<Model> bind_model(nb::module_& module);
void bind_decoding(nb::module_& module, nb::class_<Model> model);
void bind_checkpoints(nb::module_& module, nb::class_<Model> model);
void bind_checksums(nb::module_& module);
void bind_saves(nb::module_& module);
void bind_encodings(nb::module_& module, nb::class_<Model> model);
void bind_experts(nb::class_<Model> model);
void bind_layer_work(nb::module_& module, nb::class_<Model> model);
void bind_gguf(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_training_kernels(nb::module_& module);
void bind_patterns(nb::module_& module);
void bind_placement(nb::module_& module);
void bind_planning(nb::module_& module);
void bind_splitting(nb::module_& module, nb::class_<Model> model);

}  // namespace overspill::bindings
