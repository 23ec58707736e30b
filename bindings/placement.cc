// The parts of placement that the front end uses without a pool.

#include "bindings.h"
#include "placement/forecast.h"
#include "placement/tiling.h"

namespace overspill::bindings {

void bind_placement(nb::module_& module) {
  using Experts = std::vector<PartBytes>;
  module.def("most_block_bytes", most_block_bytes);
  nb::class_<Tiler>(module, "Tiler")
      .def(nb::init<Tier, std::size_t, const Experts&>())
      .def("is_oversized", &Tiler::is_oversized)
      .def("rows_per_tile", &Tiler::rows_per_tile);
  nb::class_<Outline::Layer>(module, "OutlineLayer").def(nb::init<PartBytes, bool>());
  nb::class_<Outline>(module, "Outline").def(nb::init<std::vector<Outline::Layer>, Experts>());
  nb::class_<Forecast>(module, "Forecast")
      .def(nb::init<>())
      .def("seed", &Forecast::seed)
      .def("observe", &Forecast::observe)
      .def("next", &Forecast::next);
}

}  // namespace overspill::bindings
