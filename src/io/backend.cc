#include "io/backend.h"

#include "base/system.h"
#include "overspill/error.h"

namespace overspill {

std::unique_ptr<IoBackend> select_io_backend() {
  const std::string wanted = environment("OVERSPILL_IO");
  if (wanted == "threads" || wanted == "buffered") return make_thread_backend();
  if (!wanted.empty() && wanted != "io_uring") {
    throw Error("OVERSPILL_IO is '" + wanted + "'. Use io_uring, threads or buffered.");
  }
  if (auto backend = make_uring_backend()) return backend;
  if (wanted.empty()) return make_thread_backend();
  throw Error(
      "OVERSPILL_IO asks for io_uring, but this system forbids it or liburing was missing when "
      "overspill was built. Unset it.");
}

Caching select_caching() {
  return environment("OVERSPILL_IO") == "buffered" ? Caching::kBuffered
                                                   : Caching::kDirectIfPossible;
}

}  // namespace overspill
