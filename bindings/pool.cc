#include "engine/pool.h"

#include "bindings.h"

namespace overspill::bindings {

void bind_pool(nb::module_& module) {
  nb::class_<PoolOptions>(module, "PoolOptions")
      .def(nb::init<>())
      .def_rw("budgets", &PoolOptions::budgets)
      .def_rw("gpu", &PoolOptions::gpu)
      .def_rw("gpu_allowance_bytes", &PoolOptions::gpu_allowance_bytes)
      .def_rw("ram_allowance_bytes", &PoolOptions::ram_allowance_bytes);
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<const PoolOptions&>(), NoGil())
      .def("synchronize", &Pool::synchronize, NoGil())
      .def("trim", &Pool::trim, NoGil())
      .def("note_out_of_memory", &Pool::note_out_of_memory, NoGil())
      .def("expect_in_ram", &Pool::expect_in_ram, NoGil())
      .def("gpu_floor", &Pool::gpu_floor, NoGil())
      .def("compute_budget", &Pool::compute_budget, NoGil())
      .def("is_all_resident", &Pool::is_all_resident, NoGil())
      .def("is_unusable", &Pool::is_unusable, NoGil())
      .def("report", &Pool::report, nb::arg("ceilings") = Report::Rates(), NoGil())
      .def("is_losing_time", &Pool::is_losing_time, NoGil())
      .def("warning", &Pool::warning, NoGil())
      .def("start_trace", &Pool::start_trace, NoGil())
      .def("stop_trace", &Pool::stop_trace, NoGil());
}

}  // namespace overspill::bindings
