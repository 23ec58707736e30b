#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>

#include "bindings.h"
#include "io/folders.h"
#include "io/pending_file.h"
#include "io/pending_folder.h"

namespace overspill::bindings {
namespace {

namespace fs = std::filesystem;

// A context manager. Ctrl-C could stop one in Python from letting go of the folder's lock.
struct FolderSave {
  fs::path folder;
  std::function<std::vector<std::string>(fs::path)> find_superseded;
  std::unique_ptr<PendingFolder> pending{};

  fs::path enter() {
    pending = std::make_unique<PendingFolder>(folder);
    return pending->path();
  }

  void exit(const nb::args& error) {
    const bool publishes = error[0].is_none();
    const nb::gil_scoped_release released;
    const std::unique_ptr<PendingFolder> ending = std::move(pending);
    if (publishes && ending) ending->publish(find_superseded(ending->path()));
  }
};

// `write` is given the file's descriptor.
void replace_file(const fs::path& path, const std::function<void(int)>& write) {
  PendingFile pending(path);
  write(pending.file().descriptor());
  pending.publish();
}

}  // namespace

void bind_saves(nb::module_& module) {
  nb::class_<FolderSave>(module, "FolderSave")
      .def("__init__",
           [](FolderSave* self, fs::path folder, decltype(FolderSave::find_superseded) find) {
             new (self) FolderSave{std::move(folder), std::move(find)};
           })
      .def("__enter__", &FolderSave::enter, NoGil())
      .def("__exit__", &FolderSave::exit);
  module.def("replace_file", replace_file, NoGil());
  module.def("sync_path", sync_path, NoGil());
  module.def("recover_save", PendingFolder::recover, NoGil());
}

}  // namespace overspill::bindings
