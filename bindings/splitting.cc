// Split passes. Memory crosses as addresses.

#include "bindings.h"
#include "engine/splitter.h"

namespace overspill::bindings {
namespace {

void split_product(Model& model, ParameterId id, const MatrixForm& form, DType dtype,
                   std::size_t pairs, std::size_t pairs_per_input, std::uintptr_t inputs,
                   std::uintptr_t outputs, std::uintptr_t choices, Stream stream) {
  model.splitter().multiply(id,
                            {form, dtype, pairs, pairs_per_input, pointer_from(inputs),
                             pointer_from(outputs), pointer_from<std::int64_t>(choices)},
                            stream);
}

void multiply_resident(Model& model, const MatrixForm& form, DType dtype, std::size_t pairs,
                       std::size_t pairs_per_input, std::uintptr_t inputs, std::uintptr_t outputs,
                       std::uintptr_t matrices, Stream stream) {
  model.decoder().multiply({form, pointer_from<const void* const>(matrices), 0, pairs,
                            pairs_per_input, pointer_from(inputs), pointer_from(outputs), dtype},
                           stream);
}

void split_neurons(Model& model, std::size_t table, std::size_t tokens, std::uintptr_t operands,
                   std::uintptr_t totals, Stream stream) {
  model.splitter().apply_neurons(table, tokens, pointer_from<float>(operands),
                                 pointer_from<double>(totals), stream);
}

bool look_up(Model& model, ParameterId id, std::size_t row_bytes, std::uintptr_t rows,
             std::size_t count, std::uintptr_t to) {
  return model.splitter().look_up(id, row_bytes, pointer_from<std::int64_t>(rows), count,
                                  pointer_from(to));
}

}  // namespace

void bind_splitting(nb::module_& module, nb::class_<Model> model) {
  module.attr("MOST_SPLIT_TOKENS") = kMostSplitTokens;
  module.attr("MOST_SPLIT_PAIRS") = element::kMostSplitPairs;
  module.attr("LEAST_SPLIT_BYTES") = kLeastSplitBytes;
  model.def("begin_split", of(&Model::splitter, &Splitter::begin), NoGil())
      .def("leave_split", of(&Model::splitter, &Splitter::leave), NoGil())
      .def("is_finishing_split", of(&Model::splitter, &Splitter::is_finishing), NoGil())
      .def("resume_split", of(&Model::splitter, &Splitter::resume), NoGil())
      .def("end_split", of(&Model::splitter, &Splitter::end), NoGil())
      .def("is_splitting", of(&Model::splitter, &Splitter::is_splitting), NoGil())
      .def("splits", of(&Model::splitter, &Splitter::takes), NoGil())
      .def("multiply_pairs", multiply_resident, NoGil())
      .def("splits_neurons", of(&Model::splitter, &Splitter::takes_neurons), NoGil())
      .def("split_neurons", split_neurons, NoGil())
      .def("split_lookup", look_up, NoGil())
      .def("split_product", split_product, NoGil());
}

}  // namespace overspill::bindings
