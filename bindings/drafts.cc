#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>

#include "bindings.h"
#include "io/draft.h"
#include "io/folder_draft.h"
#include "io/folders.h"

namespace overspill::bindings {
namespace {

namespace fs = std::filesystem;

// A context manager. Ctrl-C could stop one in Python from letting go of the folder's lock.
struct Drafting {
  fs::path folder;
  std::function<std::vector<std::string>(fs::path)> find_superseded;
  std::unique_ptr<FolderDraft> draft{};

  fs::path enter() {
    draft = std::make_unique<FolderDraft>(folder);
    return draft->path();
  }

  void exit(const nb::args& error) {
    const bool publishes = error[0].is_none();
    const nb::gil_scoped_release released;
    const std::unique_ptr<FolderDraft> ending = std::move(draft);
    if (publishes && ending) ending->publish(find_superseded(ending->path()));
  }
};

// `write` is given the file's descriptor.
void replace_file(const fs::path& path, const std::function<void(int)>& write) {
  Draft draft(path);
  write(draft.file().descriptor());
  draft.publish();
}

}  // namespace

void bind_drafts(nb::module_& module) {
  nb::class_<Drafting>(module, "Drafting")
      .def("__init__",
           [](Drafting* self, fs::path folder, decltype(Drafting::find_superseded) find) {
             new (self) Drafting{std::move(folder), std::move(find)};
           })
      .def("__enter__", &Drafting::enter, NoGil())
      .def("__exit__", &Drafting::exit);
  module.def("replace_file", replace_file, NoGil());
  module.def("sync_path", sync_path, NoGil());
  module.def("recover_draft", FolderDraft::recover, NoGil());
}

}  // namespace overspill::bindings
