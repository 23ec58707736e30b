#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/workers.h"
#include "io/backend.h"

namespace overspill {
namespace {

class ThreadBackend final : public IoBackend {
 public:
  [[nodiscard]] const char* name() const override { return "threads"; }

  void submit(IoOperation operation) override {
    threads_.submit([op = std::move(operation)] { op.finished(perform(op)); });
  }

 private:
  Workers threads_{"io", kBulkQueueDepth};
};

}  // namespace

std::int64_t perform(const IoOperation& operation) {
  const int descriptor = operation.file->descriptor();
  const auto offset = static_cast<off_t>(operation.offset);
  const ssize_t count = operation.is_write
                            ? pwrite(descriptor, operation.data, operation.bytes, offset)
                            : pread(descriptor, operation.data, operation.bytes, offset);
  return count < 0 ? -errno : count;
}

std::unique_ptr<IoBackend> make_thread_backend() { return std::make_unique<ThreadBackend>(); }

}  // namespace overspill
