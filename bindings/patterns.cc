// Telling in microseconds whether some thousands of Python objects are still as they were.

#include <cstdint>
#include <vector>

#include "bindings.h"

namespace overspill::bindings {
namespace {

enum class Match : std::uint8_t {
  kSame,        // The value itself, or a number or text that equals it.
  kEqual,       // Whatever equals the value.
  kAny,         // Any object whose type is the value. It is collected.
  kWeak,        // What the value, a weak reference, refers to.
  kSequence,    // A tuple or list whose type is the value, and whose items match the parts.
  kItems,       // A dict or a class with just these keys, in order, whose values match the parts.
  kSomeItems,   // A dict with these keys among others.
  kAttributes,  // As kWeak, and its type and its dict match the two parts.
};

bool is_same(PyObject* object, PyObject* value) {
  if (object == value) return true;
  if (Py_TYPE(object) != Py_TYPE(value)) return false;
  const bool is_plain =
      PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value);
  return is_plain && nb::handle(object).equal(nb::handle(value));
}

// It is made from nested tuples of a Match, a value, keys and parts. The collector cannot see
// through it, so nothing that it holds may lead back to its owner.
class Pattern {
 public:
  explicit Pattern(nb::handle description)
      : match_(nb::cast<Match>(description[0])), value_(description[1]) {
    for (const nb::handle key : description[2]) keys_.push_back(nb::borrow(key));
    for (const nb::handle part : description[3]) parts_.emplace_back(part);
    const bool has_keys = match_ == Match::kItems || match_ == Match::kSomeItems;
    if ((has_keys && keys_.size() != parts_.size()) ||
        (match_ == Match::kAttributes && parts_.size() != 2)) {
      throw nb::value_error("a pattern has the wrong number of parts");
    }
  }

  // What it collects, or None if `object` does not match.
  [[nodiscard]] nb::object match(nb::handle object) const {
    nb::list collected;
    if (!matches(object.ptr(), collected)) return nb::none();
    return collected;
  }

 private:
  bool matches(PyObject* object, nb::list& collected) const {
    switch (match_) {
      case Match::kSame:
        return is_same(object, value_.ptr());
      case Match::kEqual:
        return Py_TYPE(object) == Py_TYPE(value_.ptr()) && value_.equal(nb::handle(object));
      case Match::kAny:
        collected.append(nb::handle(object));
        return nb::handle(object).type().is(value_);
      case Match::kWeak:
        return is_referent(object);
      case Match::kSequence:
        return nb::handle(object).type().is(value_) && has_sequence(object, collected);
      case Match::kItems:
        return has_items(object, collected);
      case Match::kSomeItems:
        return has_some_items(object, collected);
      case Match::kAttributes:
        return is_referent(object) && has_attributes(object, collected);
    }
    return false;
  }

  bool is_referent(PyObject* object) const { return object != Py_None && value_().is(object); }

  bool has_sequence(PyObject* sequence, nb::list& collected) const {
    if (!(PyTuple_Check(sequence) || PyList_Check(sequence))) return false;
    if (PySequence_Fast_GET_SIZE(sequence) != std::ssize(parts_)) return false;
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      if (!parts_[i].matches(PySequence_Fast_ITEMS(sequence)[i], collected)) return false;
    }
    return true;
  }

  bool has_items(PyObject* owner, nb::list& collected) const {
    PyObject* dict = PyType_Check(owner) ? reinterpret_cast<PyTypeObject*>(owner)->tp_dict : owner;
    if (dict == nullptr || !PyDict_Check(dict) || PyDict_GET_SIZE(dict) != std::ssize(parts_)) {
      return false;
    }
    Py_ssize_t position = 0;
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      if (PyDict_Next(dict, &position, &key, &value) == 0 || !is_same(key, keys_[i].ptr()) ||
          !parts_[i].matches(value, collected)) {
        return false;
      }
    }
    return true;
  }

  bool has_some_items(PyObject* dict, nb::list& collected) const {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      PyObject* value = PyDict_GetItem(dict, keys_[i].ptr());
      if (value == nullptr || !parts_[i].matches(value, collected)) return false;
    }
    return true;
  }

  bool has_attributes(PyObject* object, nb::list& collected) const {
    if (!parts_[0].matches(nb::handle(object).type().ptr(), collected)) return false;
    const nb::object dict = nb::steal(PyObject_GenericGetDict(object, nullptr));
    if (!dict.is_valid()) throw nb::python_error();
    return parts_[1].matches(dict.ptr(), collected);
  }

  Match match_;
  nb::object value_;
  std::vector<nb::object> keys_;
  std::vector<Pattern> parts_;
};

}  // namespace

void bind_patterns(nb::module_& module) {
  nb::enum_<Match>(module, "Match")
      .value("SAME", Match::kSame)
      .value("EQUAL", Match::kEqual)
      .value("ANY", Match::kAny)
      .value("WEAK", Match::kWeak)
      .value("SEQUENCE", Match::kSequence)
      .value("ITEMS", Match::kItems)
      .value("SOME_ITEMS", Match::kSomeItems)
      .value("ATTRIBUTES", Match::kAttributes);
  nb::class_<Pattern>(module, "Pattern").def(nb::init<nb::handle>()).def("match", &Pattern::match);
}

}  // namespace overspill::bindings
