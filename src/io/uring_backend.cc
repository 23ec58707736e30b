#include "io/backend.h"

#ifdef OVERSPILL_HAS_LIBURING

#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/workers.h"

namespace overspill {
namespace {

// One long-lived thread owns the ring: the kernel cancels the I/O of a submitter that exits.
class UringBackend final : public IoBackend {
 public:
  ~UringBackend() override {
    if (thread_) {
      {
        const std::scoped_lock lock(mutex_);
        stopping_ = true;
        eventfd_write(doorbell_, 1);
      }
      thread_.reset();
    }
    if (has_ring_) io_uring_queue_exit(&ring_);
    if (doorbell_ >= 0) close(doorbell_);
  }

  bool start() {
    doorbell_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    has_ring_ = io_uring_queue_init(2 * kQueueDepth, &ring_, 0) == 0;
    // This feature came with plain reads and writes, in Linux 5.6.
    if (doorbell_ < 0 || !has_ring_ || (ring_.features & IORING_FEAT_RW_CUR_POS) == 0) return false;
    thread_.emplace("uring", 1).submit([this] { run(); });
    return true;
  }

  [[nodiscard]] const char* name() const override { return "io_uring"; }

  void submit(IoOperation operation) override {
    const std::scoped_lock lock(mutex_);
    arrivals_.push_back(std::move(operation));
    if (arrivals_.size() == 1) eventfd_write(doorbell_, 1);
  }

 private:
  static constexpr std::uint64_t kDoorbell = 0;

  void run() {
    watch_doorbell();
    while (take_arrivals() || !in_flight_.empty()) {
      const int result = io_uring_submit_and_wait(&ring_, 1);
      // The kernel is short of resources; the entries stay queued for the next try.
      if (result < 0 && result != -EINTR) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      reap();
    }
  }

  void watch_doorbell() {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(entry, doorbell_, POLLIN);
    entry->user_data = kDoorbell;
  }

  // Returns false once the back end is stopping.
  bool take_arrivals() {
    const std::scoped_lock lock(mutex_);
    for (IoOperation& op : std::exchange(arrivals_, {})) {
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      const auto bytes = static_cast<unsigned>(op.bytes);
      if (op.is_write) {
        io_uring_prep_write(entry, op.file->descriptor(), op.data, bytes, op.offset);
      } else {
        io_uring_prep_read(entry, op.file->descriptor(), op.data, bytes, op.offset);
      }
      entry->user_data = ++last_ticket_;
      in_flight_.emplace(last_ticket_, std::move(op));
    }
    return !stopping_;
  }

  void reap() {
    for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0;) {
      const std::uint64_t ticket = entry->user_data;
      const int result = entry->res;
      io_uring_cqe_seen(&ring_, entry);
      if (ticket == kDoorbell) {
        eventfd_t rings = 0;
        eventfd_read(doorbell_, &rings);
        watch_doorbell();
      } else {
        in_flight_.extract(ticket).mapped().finished(result);
      }
    }
  }

  io_uring ring_{};
  bool has_ring_ = false;
  int doorbell_ = -1;
  std::map<std::uint64_t, IoOperation> in_flight_;
  std::uint64_t last_ticket_ = kDoorbell;

  std::mutex mutex_;  // Guards the two members below.
  std::vector<IoOperation> arrivals_;
  bool stopping_ = false;

  std::optional<Workers> thread_;
};

}  // namespace

std::unique_ptr<IoBackend> make_uring_backend() {
  auto backend = std::make_unique<UringBackend>();
  return backend->start() ? std::move(backend) : nullptr;
}

}  // namespace overspill

#else

std::unique_ptr<overspill::IoBackend> overspill::make_uring_backend() { return nullptr; }

#endif
