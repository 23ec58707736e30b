#include <nanobind/ndarray.h>

#include <span>

#include "bindings.h"

namespace overspill::bindings {
namespace {

template <typename T>
using HostArray = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <typename T>
std::span<const T> span_of(const HostArray<T>& array) {
  return {array.data(), array.size()};
}

void make_pack(PackedNeurons* self, std::string path, std::uint64_t offset_bytes,
               std::size_t stride_bytes, std::size_t width, DType dtype, bool gated, bool predicted,
               const HostArray<std::uint32_t>& checksums) {
  new (self)
      PackedNeurons{std::move(path), offset_bytes,
                    stride_bytes,    width,
                    dtype,           gated,
                    predicted,       {checksums.data(), checksums.data() + checksums.size()}};
}

bool pack_is_faster(const Pool& pool, const std::vector<ParameterSpec>& parameters,
                    const ModelOptions& options, const std::vector<double>& window_fractions) {
  return Model::pack_is_faster(pool, parameters, options, window_fractions);
}

void read_rows(Model& model, ParameterId id, std::size_t row_elements,
               const HostArray<std::int64_t>& rows, std::uintptr_t to) {
  model.decoder().read_rows(id, row_elements, span_of(rows), pointer_from(to));
}

bool apply_neurons(Model& model, std::size_t table, const HostArray<std::int32_t>& uses,
                   std::size_t tokens, std::uintptr_t inputs, std::uintptr_t scores,
                   std::uintptr_t first_bias, std::uintptr_t up_bias, std::uintptr_t outputs,
                   Stream stream) {
  return model.decoder().apply_neurons(
      table, span_of(uses),
      {tokens, pointer_from<float>(inputs), pointer_from<float>(scores),
       pointer_from<float>(first_bias), pointer_from<float>(up_bias), pointer_from(outputs)},
      stream);
}

}  // namespace

void bind_decoding(nb::module_& module, nb::class_<Model> model) {
  using Ids = std::vector<ParameterId>;
  nb::class_<PackedNeurons>(module, "PackedNeurons").def("__init__", make_pack);
  nb::class_<RecordTable>(module, "RecordTable")
      .def(nb::init<std::string, std::size_t, std::size_t, Ids>())
      .def(nb::init<std::string, std::size_t, std::size_t, Ids, PackedNeurons, Ids>())
      .def_rw("router", &RecordTable::router);
  nb::class_<Decoding>(module, "Decoding")
      .def(nb::init<Ids, Ids, std::vector<RecordTable>, bool, Ids>());
  model.def_static("pack_is_faster", pack_is_faster, NoGil())
      .def("reads_rows", of(&Model::decoder, &Decoder::reads_rows), NoGil())
      .def("read_rows", read_rows, NoGil())
      .def("reads_any_records", of(&Model::decoder, &Decoder::reads_any_records), NoGil())
      .def("reads_records", of(&Model::decoder, &Decoder::reads_records), NoGil())
      .def("note_whole_fetch", of(&Model::decoder, &Decoder::note_whole_fetch), NoGil())
      .def("apply_neurons", apply_neurons, NoGil());
}

}  // namespace overspill::bindings
