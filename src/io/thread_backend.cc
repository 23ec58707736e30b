#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/thread_pool.h"
#include "io/backend.h"

namespace overspill {
namespace {

class ThreadBackend final : public IoBackend {
 public:
  [[nodiscard]] const char* name() const override { return "threads"; }

  void submit(IoOperation operation) override {
    threads_.submit([op = std::move(operation)] {
      const int descriptor = op.file->descriptor();
      const auto offset = static_cast<off_t>(op.offset);
      const ssize_t count = op.is_write ? pwrite(descriptor, op.data, op.bytes, offset)
                                        : pread(descriptor, op.data, op.bytes, offset);
      op.finished(count < 0 ? -errno : count);
    });
  }

 private:
  ThreadPool threads_{"io", kQueueDepth};
};

}  // namespace

std::unique_ptr<IoBackend> make_thread_backend() { return std::make_unique<ThreadBackend>(); }

}  // namespace overspill
