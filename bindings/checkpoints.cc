#include <utility>

#include "bindings.h"
#include "checkpoint/checkpoint_file.h"

namespace overspill::bindings {
namespace {

std::vector<Section> save(Model& model, const std::vector<Values>& values, CheckpointWriter* to,
                          Stream stream) {
  return model.checkpoints().save(values, to, stream);
}

void verify(Model& model, const std::vector<std::string>& names,
            const std::vector<Section>& sections, const CheckpointReader& from) {
  model.checkpoints().verify(names, sections, from);
}

void restore(Model& model, const std::vector<Values>& values, const std::vector<Section>& sections,
             const CheckpointReader& from, Stream stream) {
  model.checkpoints().restore(values, sections, from, stream);
}

Memory snapshot(Model& model, const std::vector<ParameterId>& ids, Field field,
                const std::string& folder) {
  return {model.checkpoints().snapshot(ids, field, folder)};
}

}  // namespace

void bind_checkpoints(nb::module_& module, nb::class_<Model> model) {
  nb::class_<Values>(module, "Values")
      .def(nb::init<std::string, std::vector<ParameterId>, Field>())
      .def("__init__",
           [](Values* self, std::string name, Address address, std::size_t bytes) {
             new (self) Values{.name = std::move(name), .address = address, .bytes = bytes};
           })
      .def_rw("bytes_before", &Values::bytes_before)
      .def_rw("bytes_after", &Values::bytes_after);
  nb::class_<Section>(module, "Section")
      .def(nb::init<std::uint64_t, std::uint64_t, std::uint32_t>())
      .def_ro("offset", &Section::offset)
      .def_ro("bytes", &Section::bytes)
      .def_ro("checksum", &Section::checksum);
  nb::class_<CheckpointWriter>(module, "CheckpointWriter")
      .def(nb::init<std::string>(), NoGil())
      .def("commit", &CheckpointWriter::commit, NoGil())
      .def("close", [](nb::handle self) { nb::inst_destruct(self); });
  nb::class_<CheckpointReader>(module, "CheckpointReader")
      .def(nb::init<std::string>(), NoGil())
      .def("check_bounds", &CheckpointReader::check_bounds)
      .def("manifest", [](const CheckpointReader& self) {
        return nb::bytes(self.manifest().data(), self.manifest().size());
      });
  model.def("save", save, nb::arg(), nb::arg().none(), nb::arg(), NoGil())
      .def("snapshot", snapshot, NoGil())
      .def("verify", verify, NoGil())
      .def("restore", restore, NoGil());
}

}  // namespace overspill::bindings
