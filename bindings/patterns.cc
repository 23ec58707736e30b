// Telling in microseconds whether some thousands of Python objects are still as they were.

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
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

bool is_number_or_text(PyObject* value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value);
}

bool is_same(PyObject* object, PyObject* value) {
  return object == value || (Py_TYPE(object) == Py_TYPE(value) && is_number_or_text(value) &&
                             nb::handle(object).equal(nb::handle(value)));
}

// Borrowed: the object keeps it.
PyObject* dict_of(PyObject* object) {
  const nb::object dict = nb::steal(PyObject_GenericGetDict(object, nullptr));
  if (!dict.is_valid()) throw nb::python_error();
  return dict.ptr();
}

// Up to Python 3.12, every change gives a dict a number that no other has had.
#if PY_VERSION_HEX < 0x030D0000
constexpr bool kDictsHaveVersions = true;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
std::uint64_t version_of(PyObject* dict) {
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}
#pragma GCC diagnostic pop
#else
constexpr bool kDictsHaveVersions = false;
std::uint64_t version_of(PyObject* /*dict*/) { return 0; }
#endif

// The containers that a match went through. It holds no references to them: each comes after its
// owner, so it is looked at only once that is known to have it still.
class Trail {
 public:
  explicit Trail(bool is_wanted) : is_usable_(is_wanted && kDictsHaveVersions) {}

  void give_up() { is_usable_ = false; }
  void add_dict(PyObject* dict) { add({Kind::kDict, dict, nullptr, version_of(dict)}); }
  void add_equal(PyObject* object, PyObject* value) { add({Kind::kEqual, object, value, 0}); }
  void add_object(PyObject* object) {
    const auto type = reinterpret_cast<std::uintptr_t>(Py_TYPE(object));
    add({Kind::kObject, object, dict_of(object), type});
  }
  // A list has no version, so it is compared with a copy.
  void add_list(PyObject* list) {
    if (!is_usable_) return;
    const std::span items(PySequence_Fast_ITEMS(list), PyList_GET_SIZE(list));
    const auto is_plain = [](nb::handle item) {
      return item.is_none() || PyBool_Check(item.ptr()) || is_number_or_text(item.ptr());
    };
    if (!std::ranges::all_of(items, is_plain)) return give_up();
    const nb::list copy(nb::tuple(nb::handle{list}));
    add_equal(list, copies_.emplace_back(copy).ptr());
  }

  [[nodiscard]] bool is_intact() const {
    return is_usable_ && std::ranges::all_of(marks_, [](const Mark& mark) {
             if (mark.kind == Kind::kDict) return version_of(mark.object) == mark.number;
             if (mark.kind == Kind::kEqual)
               return nb::handle(mark.object).equal(nb::handle(mark.other));
             return reinterpret_cast<std::uintptr_t>(Py_TYPE(mark.object)) == mark.number &&
                    dict_of(mark.object) == mark.other;
           });
  }

 private:
  enum class Kind : std::uint8_t { kDict, kEqual, kObject };
  struct Mark {
    Kind kind;
    PyObject* object;
    PyObject* other;
    std::uint64_t number;
  };

  void add(const Mark& mark) {
    if (is_usable_) marks_.push_back(mark);
  }

  bool is_usable_;
  std::vector<Mark> marks_;
  std::vector<nb::object> copies_;
};

struct Findings {
  nb::list collected;
  Trail trail;
};

// It is made from nested tuples of a Match, a value, keys and parts. The collector cannot see
// through it, so nothing that it holds may lead back to its owner.
class Node {
 public:
  explicit Node(nb::handle description)
      : match_(nb::cast<Match>(description[0])), value_(description[1]) {
    for (const nb::handle key : description[2]) keys_.push_back(nb::borrow(key));
    for (const nb::handle part : description[3]) parts_.emplace_back(part);
    const bool has_keys = match_ == Match::kItems || match_ == Match::kSomeItems;
    if ((has_keys && keys_.size() != parts_.size()) ||
        (match_ == Match::kAttributes && parts_.size() != 2)) {
      throw nb::value_error("a pattern has the wrong number of parts");
    }
  }

  bool matches(PyObject* object, Findings& found) const {
    switch (match_) {
      case Match::kSame:
        return is_same(object, value_.ptr());
      case Match::kEqual:
        found.trail.add_equal(object, value_.ptr());
        return Py_TYPE(object) == Py_TYPE(value_.ptr()) && value_.equal(nb::handle(object));
      case Match::kAny:
        found.collected.append(nb::handle(object));
        found.trail.give_up();
        return nb::handle(object).type().is(value_);
      case Match::kWeak:
        return is_referent(object);
      case Match::kSequence:
        return nb::handle(object).type().is(value_) && has_sequence(object, found);
      case Match::kItems:
        return has_items(object, found);
      case Match::kSomeItems:
        return has_some_items(object, found);
      case Match::kAttributes:
        return is_referent(object) && has_attributes(object, found);
    }
    return false;
  }

 private:
  bool is_referent(PyObject* object) const { return object != Py_None && value_().is(object); }

  bool has_sequence(PyObject* sequence, Findings& found) const {
    if (!(PyTuple_Check(sequence) || PyList_Check(sequence))) return false;
    if (PySequence_Fast_GET_SIZE(sequence) != std::ssize(parts_)) return false;
    if (PyList_Check(sequence)) found.trail.add_list(sequence);
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      if (!parts_[i].matches(PySequence_Fast_ITEMS(sequence)[i], found)) return false;
    }
    return true;
  }

  bool has_items(PyObject* owner, Findings& found) const {
    PyObject* dict = PyType_Check(owner) ? reinterpret_cast<PyTypeObject*>(owner)->tp_dict : owner;
    if (dict == nullptr || !PyDict_Check(dict) || PyDict_GET_SIZE(dict) != std::ssize(parts_)) {
      return false;
    }
    found.trail.add_dict(dict);
    Py_ssize_t position = 0;
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      if (PyDict_Next(dict, &position, &key, &value) == 0 || !is_same(key, keys_[i].ptr()) ||
          !parts_[i].matches(value, found)) {
        return false;
      }
    }
    return true;
  }

  bool has_some_items(PyObject* dict, Findings& found) const {
    if (!PyDict_Check(dict)) return false;
    found.trail.add_dict(dict);
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      PyObject* value = PyDict_GetItem(dict, keys_[i].ptr());
      if (value == nullptr || !parts_[i].matches(value, found)) return false;
    }
    return true;
  }

  bool has_attributes(PyObject* object, Findings& found) const {
    if (!parts_[0].matches(nb::handle(object).type().ptr(), found)) return false;
    found.trail.add_object(object);
    return parts_[1].matches(dict_of(object), found);
  }

  Match match_;
  nb::object value_;
  std::vector<nb::object> keys_;
  std::vector<Node> parts_;
};

class Pattern {
 public:
  explicit Pattern(nb::handle description) : root_(description) {}

  // What it collects, or None if `object` does not match.
  nb::object match(nb::handle object) {
    Findings found{{}, Trail(false)};
    return root_.matches(object.ptr(), found) ? nb::object(found.collected) : nb::none();
  }

  // Faster, for an object that has lived since the last call. It must always be the same one.
  bool still_matches(nb::handle object) {
    if (trail_.is_intact()) return true;
    trail_.give_up();
    Findings found{{}, Trail(true)};
    if (!root_.matches(object.ptr(), found)) return false;
    trail_ = std::move(found.trail);
    return true;
  }

 private:
  Node root_;
  Trail trail_{false};
};

// Each body is a function with its code, its defaults and its keyword defaults. Reading those in
// Python would call every audit hook.
bool are_bodies_unchanged(const nb::list& bodies) {
  const auto is = [](const PyObject* found, nb::handle wanted) {
    return (found != nullptr ? found : Py_None) == wanted.ptr();
  };
  for (const nb::handle each : bodies) {
    const auto body = nb::cast<nb::tuple>(each);
    if (body.size() != 4 || !PyFunction_Check(body[0].ptr())) return false;
    PyObject* function = body[0].ptr();
    if (!is(PyFunction_GetCode(function), body[1]) ||
        !is(PyFunction_GetDefaults(function), body[2]) ||
        !is(PyFunction_GetKwDefaults(function), body[3])) {
      return false;
    }
  }
  return true;
}

}  // namespace

void bind_patterns(nb::module_& module) {
  module.def("are_bodies_unchanged", are_bodies_unchanged);
  nb::enum_<Match>(module, "Match")
      .value("SAME", Match::kSame)
      .value("EQUAL", Match::kEqual)
      .value("ANY", Match::kAny)
      .value("WEAK", Match::kWeak)
      .value("SEQUENCE", Match::kSequence)
      .value("ITEMS", Match::kItems)
      .value("SOME_ITEMS", Match::kSomeItems)
      .value("ATTRIBUTES", Match::kAttributes);
  nb::class_<Pattern>(module, "Pattern")
      .def(nb::init<nb::handle>())
      .def("match", &Pattern::match)
      .def("still_matches", &Pattern::still_matches);
}

}  // namespace overspill::bindings
