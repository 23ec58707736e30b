#include "bindings.h"
#include "gguf/header.h"
#include "overspill/error.h"

namespace overspill::bindings {
namespace {

template <typename Number>
nb::object item_of(Number number, const std::string& /*key*/, std::size_t /*index*/,
                   const std::string& /*file*/) {
  return nb::cast(number);
}

// A tokenizer with a changed string would be silently wrong. Other strings only describe the model,
// and llama.cpp cuts some of them short in the middle of a character.
nb::object item_of(const std::string& bytes, const std::string& key, std::size_t index,
                   const std::string& file) {
  const char* errors = key.starts_with("tokenizer.") ? "strict" : "replace";
  if (PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), errors)) {
    return nb::steal(text);
  }
  if (PyErr_ExceptionMatches(PyExc_UnicodeDecodeError) == 0) throw nb::python_error();
  PyErr_Clear();
  throw FormatError("string " + std::to_string(index) + " of " + key + " in " + file +
                    " is not UTF-8. The file is damaged or was badly converted: get another copy.");
}

nb::dict dict_of(const gguf::Metadata& metadata, const std::string& file) {
  nb::dict dict;
  for (const auto& entry : metadata) {
    nb::list list;
    std::visit(
        [&](const auto& items) {
          for (std::size_t i = 0; i < items.size(); ++i) {
            list.append(item_of(items[i], entry.first, i, file));
          }
        },
        entry.second.items);
    dict[entry.first.c_str()] = entry.second.is_array ? nb::object(list) : nb::object(list[0]);
  }
  return dict;
}

nb::tuple read_gguf_header(const std::string& name, std::uint64_t size_bytes,
                           const nb::callable& read) {
  const gguf::Header header =
      gguf::read_header({name, size_bytes, [&](std::uint64_t offset, std::size_t count) {
                           const auto bytes = nb::cast<nb::bytes>(read(offset, count));
                           return std::string(bytes.c_str(), bytes.size());
                         }});
  nb::list tensors;
  for (const gguf::Tensor& tensor : header.tensors) {
    tensors.append(nb::make_tuple(tensor.name, tensor.offset_bytes, tensor.shape, tensor.encoding));
  }
  return nb::make_tuple(dict_of(header.metadata, name), tensors);
}

}  // namespace

void bind_gguf(nb::module_& module) { module.def("read_gguf_header", read_gguf_header); }

}  // namespace overspill::bindings
