// overspill._native. Every call that can wait gives up the GIL. Keep _native.pyi in step.

#include <utility>

#include "base/bytes.h"
#include "base/system.h"
#include "bindings.h"
#include "device/cards.h"
#include "dlpack.h"
#include "engine/engine.h"
#include "memory/resident_set.h"
#include "overspill/error.h"
#include "placement/budget.h"
#include "store/snapshot.h"

namespace overspill::bindings {
namespace {

struct OffloadedActivation {
  std::shared_ptr<Activation> held;
};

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
      .value("FLOAT16", DType::kFloat16);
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
      .def("dlpack",
           [](const Memory& self, const Layout& layout) { return to_dlpack(self.data, layout); })
      .def("__bool__", [](const Memory& self) { return self.data != nullptr; })
      .def("shared", [](const Memory& self) { return self.data.use_count() > 1; });
  const nb::class_<OffloadedActivation> activation(module, "Activation");
  nb::class_<Pass>(module, "Pass").def(nb::init<double, double, bool>());
  nb::class_<Address>(module, "Address")
      .def("__init__", [](Address* self, std::uintptr_t address, Tier tier) {
        new (self) Address{pointer_from(address), tier};
      });
  nb::class_<FileRange>(module, "FileRange")
      .def(nb::init<std::string, std::uint64_t, std::size_t, DType>());
  nb::class_<ParameterSpec>(module, "ParameterSpec")
      .def(nb::init<std::string, std::size_t, DType, std::vector<FileRange>, bool>());
  nb::class_<Budgets>(module, "Budgets")
      .def(nb::init<Limit, Limit, std::vector<std::string>>(), none, none, nb::arg())
      .def_ro("gpu_bytes", &Budgets::gpu_bytes)
      .def_ro("ram_bytes", &Budgets::ram_bytes)
      .def_ro("disk_folders", &Budgets::disk_folders);
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("budgets", &EngineOptions::budgets)
      .def_rw("gpu", &EngineOptions::gpu)
      .def_rw("gpu_allowance_bytes", &EngineOptions::gpu_allowance_bytes)
      .def_rw("handed_over_from", &EngineOptions::handed_over_from)
      .def_rw("reserved_bytes", &EngineOptions::reserved_bytes)
      .def_rw("activations", &EngineOptions::activations)
      .def_rw("decoding", &EngineOptions::decoding, nb::for_setter(nb::arg().none()))
      .def_rw("blocks", &EngineOptions::blocks);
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
      .def_ro("placement_bytes", &Report::placement_bytes)
      .def_ro("moved_bytes", &Report::moved_bytes)
      .def_ro("stall_seconds", &Report::stall_seconds)
      .def_ro("features", &Report::features)
      .def_ro("bottleneck", &Report::bottleneck)
      .def_ro("advice", &Report::advice);
}

std::vector<Memory> fetch_block(Engine& engine, std::size_t block, Stream stream, bool backward,
                                bool with_gradients) {
  std::vector<Memory> leases;
  for (Lease& lease : engine.fetch_block(block, {stream, backward, with_gradients}))
    leases.push_back({std::move(lease)});
  return leases;
}

Memory fetch_weight(Engine& engine, ParameterId id, Access access, Stream stream, bool backward) {
  return {engine.fetch_weight(id, access, {stream, backward})};
}

std::pair<Memory, double> fetch_gradient(Engine& engine, ParameterId id, Access access,
                                         Stream stream) {
  auto [values, scale] = engine.fetch_gradient(id, access, stream);
  return {{std::move(values)}, scale};
}

void accumulate_gradient(Engine& engine, ParameterId id, std::uintptr_t addend, Stream stream) {
  engine.accumulate_gradient(id, pointer_from(addend), stream);
}

void prepare_training(Engine& engine, const std::vector<ParameterId>& ids, bool optimized,
                      std::optional<DType> moments) {
  engine.prepare_training(ids, optimized, moments);
}

void check_training(Engine& engine, const std::vector<ParameterId>& ids, DType moments) {
  engine.check_training(ids, moments);
}

std::optional<OffloadedActivation> offload_activation(Engine& engine, std::uintptr_t address,
                                                      std::size_t bytes, Stream stream) {
  auto held = engine.offload_activation(pointer_from(address), bytes, stream);
  if (!held) return std::nullopt;
  return OffloadedActivation{std::move(held)};
}

void restore_activation(Engine& engine, const OffloadedActivation& activation,
                        std::uintptr_t address, Stream stream) {
  engine.restore_activation(*activation.held, pointer_from(address), stream);
}

void step(Engine& engine, const std::vector<ParameterStep>& steps, Stream stream) {
  engine.step(steps, stream);
}

Memory snapshot(Engine& engine, const std::vector<ParameterId>& ids, Field field,
                const std::string& folder) {
  return {engine.snapshot(ids, field, folder)};
}

Memory move_out_of_ram(std::uintptr_t address, std::size_t bytes, const std::string& folder) {
  return {move_to_snapshot(pointer_from<std::byte>(address), bytes, folder)};
}

nb::class_<Engine> bind_engine(nb::module_& module) {
  return nb::class_<Engine>(module, "Engine")
      .def(nb::init<std::vector<ParameterSpec>, const EngineOptions&>(), NoGil())
      .def_static("check", &Engine::check, NoGil())
      .def("prepare_training", prepare_training, nb::arg(), nb::arg(), nb::arg().none(), NoGil())
      .def("check_training", check_training, NoGil())
      .def("begin_pass", &Engine::begin_pass, NoGil())
      .def("note_out_of_memory", &Engine::note_out_of_memory, NoGil())
      .def("offload_activation", offload_activation, NoGil())
      .def("restore_activation", restore_activation, NoGil())
      .def("fetch_block", fetch_block, nb::arg(), nb::arg(), nb::arg(), nb::arg() = false, NoGil())
      .def("fetch_weight", fetch_weight, NoGil())
      .def("accumulate_gradient", accumulate_gradient, NoGil())
      .def("clear_gradient", &Engine::clear_gradient, NoGil())
      .def("scale_gradient", &Engine::scale_gradient, NoGil())
      .def("gradient_norm", &Engine::gradient_norm, NoGil())
      .def("fetch_gradient", fetch_gradient, NoGil())
      .def("step", step, NoGil())
      .def("synchronize", &Engine::synchronize, NoGil())
      .def("write", &Engine::write, NoGil())
      .def("snapshot", snapshot, NoGil())
      .def("is_as_loaded", &Engine::is_as_loaded, NoGil())
      .def("is_resident", &Engine::is_resident, NoGil())
      .def("state_bytes", &Engine::state_bytes, NoGil())
      .def("trim", &Engine::trim, NoGil())
      .def("report", &Engine::report, nb::arg("ceilings") = Report::Rates(), NoGil())
      .def("is_losing_time", &Engine::is_losing_time, NoGil())
      .def("warning", &Engine::warning, NoGil())
      .def("start_trace", &Engine::start_trace, NoGil())
      .def("stop_trace", &Engine::stop_trace, NoGil());
}

}  // namespace
}  // namespace overspill::bindings

NB_MODULE(_native, module) {
  // Models that are still alive when Python exits are no leak.
  nanobind::set_leak_warnings(false);
  overspill::bindings::bind_errors(module);
  overspill::bindings::bind_enums(module);
  overspill::bindings::bind_values(module);
  const auto engine = overspill::bindings::bind_engine(module);
  overspill::bindings::bind_checkpoints(module, engine);
  overspill::bindings::bind_decoding(module, engine);
  overspill::bindings::bind_experts(engine);
  overspill::bindings::bind_checksums(module);
  overspill::bindings::bind_drafts(module);
  overspill::bindings::bind_loss_kernels(module);
  overspill::bindings::bind_placement(module);
  overspill::bindings::bind_planning(module);
  module.def("describe_card", [] { return overspill::describe_card(); });
  module.def("format_bytes", overspill::format_bytes);
  module.def("move_to_snapshot", overspill::bindings::move_out_of_ram,
             overspill::bindings::NoGil());
  module.def("release_mapped_pages", [](std::uintptr_t address, std::size_t bytes) {
    overspill::release_mapped_pages(overspill::bindings::pointer_from(address), bytes);
  });
  module.def("room_for_a_block", overspill::room_for_a_block);
  module.def("set_ranks_on_machine", overspill::set_ranks_on_machine);
  module.def("parse_bytes", overspill::parse_bytes);
}
