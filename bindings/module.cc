// overspill._native. Every call that can wait gives up the GIL. Keep _native.pyi in step.

#include <utility>

#include "base/bytes.h"
#include "base/libraries.h"
#include "base/system.h"
#include "bindings.h"
#include "device/cards.h"
#include "dlpack.h"
#include "kernels/byte_moments.h"
#include "kernels/cpu_kernels.h"
#include "memory/resident_set.h"
#include "optim/state_layout.h"
#include "overspill/error.h"
#include "placement/budget.h"
#include "store/snapshot.h"

namespace overspill::bindings {
namespace {

void bind_errors(nb::module_& module) {
  const nb::exception<Error> base(module, "Error");
  const nb::exception<BudgetError> budget(module, "BudgetError", base);
  const nb::exception<StorageError> storage(module, "StorageError", base);
  const nb::exception<FormatError> format(module, "FormatError", base);
  for (const char* name : {"Error", "BudgetError", "StorageError", "FormatError"}) {
    module.attr(name).attr("__module__") = "overspill";
  }
}

void bind_enums(nb::module_& module) {
  nb::enum_<Tier>(module, "Tier").value("GPU", Tier::kGpu).value("RAM", Tier::kRam);
  nb::enum_<DType>(module, "DType")
      .value("FLOAT32", DType::kFloat32)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16)
      .value("BYTE", DType::kByte);
  nb::enum_<Access>(module, "Access")
      .value("READ", Access::kRead)
      .value("WRITE", Access::kWrite)
      .value("MAY_WRITE", Access::kMayWrite);
  nb::enum_<Offloading>(module, "Offloading")
      .value("NEVER", Offloading::kNever)
      .value("WHEN_SHORT", Offloading::kWhenShort)
      .value("ALWAYS", Offloading::kAlways);
  nb::enum_<Field>(module, "Field")
      .value("WEIGHT", Field::kWeight)
      .value("EXP_AVG", Field::kExpAvg)
      .value("EXP_AVG_SQ", Field::kExpAvgSq)
      .value("MASTER_EXTRA", Field::kMasterExtra);
}

void bind_values(nb::module_& module) {
  using Sizes = std::vector<std::int64_t>;
  using Limit = std::optional<std::size_t>;
  const auto none = nb::arg().none();
  nb::class_<Layout>(module, "Layout")
      .def(nb::init<DType, Sizes, Sizes, std::optional<int>>(), nb::arg(), nb::arg(), nb::arg(),
           none);
  nb::class_<Memory>(module, "Memory")
      .def_static("unowned",
                  [](std::uintptr_t address) {
                    return Memory{{std::shared_ptr<void>(), pointer_from(address)}};
                  })
      .def("dlpack",
           [](const Memory& self, const Layout& layout) { return to_dlpack(self.data, layout); })
      .def("address",
           [](const Memory& self) { return reinterpret_cast<std::uintptr_t>(self.data.get()); })
      .def("__bool__", [](const Memory& self) { return self.data != nullptr; })
      .def("shared", [](const Memory& self) { return self.data.use_count() > 1; });
  nb::class_<SnapshotWriter>(module, "SnapshotWriter")
      .def(nb::init<std::size_t, std::string>(), NoGil())
      .def(
          "append",
          [](SnapshotWriter& self, std::uintptr_t address, std::size_t bytes) {
            self.append(pointer_from<std::byte>(address), bytes);
          },
          NoGil())
      .def(
          "finish", [](SnapshotWriter& self) { return Memory{self.finish()}; }, NoGil());
  nb::class_<Pass>(module, "Pass").def(nb::init<double, double, bool>());
  nb::class_<Address>(module, "Address")
      .def("__init__", [](Address* self, std::uintptr_t address, Tier tier) {
        new (self) Address{pointer_from(address), tier};
      });
  nb::class_<FileRange>(module, "FileRange")
      .def(nb::init<std::string, std::uint64_t, std::size_t, DType>())
      .def_static("constant", [](float value) {
        return FileRange{{}, 0, sizeof(value), DType::kByte, value};
      });
  nb::class_<ParameterSpec>(module, "ParameterSpec")
      .def(nb::init<std::string, std::size_t, DType, std::vector<FileRange>, bool>());
  nb::class_<Budgets>(module, "Budgets")
      .def(nb::init<Limit, Limit, std::vector<std::string>>(), none, none, nb::arg())
      .def_ro("gpu_bytes", &Budgets::gpu_bytes)
      .def_ro("ram_bytes", &Budgets::ram_bytes)
      .def_ro("disk_folders", &Budgets::disk_folders);
  nb::class_<AdamWStep>(module, "AdamWStep")
      .def(nb::init<double, double, double, double, double, bool, std::int64_t, bool>());
  nb::class_<ParameterStep>(module, "ParameterStep")
      .def(nb::init<ParameterId, AdamWStep, std::uint64_t>())
      .def(nb::init<ParameterId, AdamWStep, std::uint64_t, Address, Address, bool>());
  nb::class_<Report>(module, "Report")
      .def_ro("wall_seconds", &Report::wall_seconds)
      .def_ro("compute_seconds", &Report::compute_seconds)
      .def_ro("rates", &Report::rates)
      .def_ro("ceilings", &Report::ceilings)
      .def_ro("cause", &Report::cause)
      .def_ro("budget_bytes", &Report::budget_bytes)
      .def_ro("peak_bytes", &Report::peak_bytes)
      .def_ro("process_peak_bytes", &Report::process_peak_bytes)
      .def_ro("placement_bytes", &Report::placement_bytes)
      .def_ro("moved_bytes", &Report::moved_bytes)
      .def_ro("stall_seconds", &Report::stall_seconds)
      .def_ro("features", &Report::features)
      .def_ro("bottleneck", &Report::bottleneck)
      .def_ro("advice", &Report::advice);
}

Memory move_out_of_ram(std::uintptr_t address, std::size_t bytes, const std::string& folder) {
  return {move_to_snapshot(pointer_from<std::byte>(address), bytes, folder)};
}

void encode_moment(Field field, std::uintptr_t values, std::size_t elements, std::uintptr_t codes) {
  select_cpu_kernels().encode_moment(field, pointer_from(values), elements, pointer_from(codes));
}

void decode_moment(Field field, std::uintptr_t codes, std::size_t elements, std::uintptr_t values) {
  select_cpu_kernels().decode_moment(field, pointer_from(codes), elements, pointer_from(values));
}

}  // namespace
}  // namespace overspill::bindings

NB_MODULE(_native, module) {
  // Models that are still alive when Python exits are no leak.
  nanobind::set_leak_warnings(false);
  overspill::bindings::bind_errors(module);
  overspill::bindings::bind_enums(module);
  overspill::bindings::bind_values(module);
  overspill::bindings::bind_pool(module);
  const auto model = overspill::bindings::bind_model(module);
  overspill::bindings::bind_checkpoints(module, model);
  overspill::bindings::bind_decoding(module, model);
  overspill::bindings::bind_encodings(module, model);
  overspill::bindings::bind_experts(model);
  overspill::bindings::bind_splitting(module, model);
  overspill::bindings::bind_layer_work(module, model);
  overspill::bindings::bind_checksums(module);
  overspill::bindings::bind_saves(module);
  overspill::bindings::bind_gguf(module);
  overspill::bindings::bind_kv_cache(module);
  overspill::bindings::bind_training_kernels(module);
  overspill::bindings::bind_patterns(module);
  overspill::bindings::bind_placement(module);
  overspill::bindings::bind_planning(module);
  module.def("describe_card", [] { return overspill::describe_card(); });
  module.attr("MOMENT_GROUP") = overspill::element::kMomentGroup;
  module.attr("LEAST_BYTE_MOMENTS") = overspill::kLeastByteMoments;
  module.def("encode_moment", overspill::bindings::encode_moment, overspill::bindings::NoGil());
  module.def("decode_moment", overspill::bindings::decode_moment, overspill::bindings::NoGil());
  module.def("format_bytes", overspill::format_bytes);
  module.def("library_changes", overspill::library_changes);
  module.def("libraries_needing",
             [](const std::string& prefix) { return overspill::libraries_needing(prefix); });
  module.def("move_to_snapshot", overspill::bindings::move_out_of_ram,
             overspill::bindings::NoGil());
  module.def("release_mapped_pages", [](std::uintptr_t address, std::size_t bytes) {
    overspill::release_mapped_pages(overspill::bindings::pointer_from(address), bytes);
  });
  module.def("room_for_a_block", overspill::room_for_a_block);
  module.def("set_ranks_on_machine", overspill::set_ranks_on_machine);
  module.def("parse_bytes", overspill::parse_bytes);
}
