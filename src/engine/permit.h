#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <thread>

namespace overspill {

class Permit;

// Decides which thread may work on a pool and its models.
class Permits {
 public:
  [[nodiscard]] bool in_forked_child() const { return getpid() != process_; }
  // Whether a permit is waiting to become exclusive. Ask it from within a wait.
  [[nodiscard]] bool is_anyone_excluding();

 private:
  friend class Permit;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t waiting_ = 0;    // Permits that are inside `wait`.
  std::size_t excluding_ = 0;  // Permits that are waiting to become exclusive.
  bool is_exclusive_ = false;
  std::thread::id requester_;
  std::function<void(Permit&)> give_way_;
  pid_t process_ = getpid();
};

// One call's right to read and change a pool's state. It is given up while the call waits for I/O,
// so that other threads go on meanwhile. A thread has one at a time.
class Permit {
 public:
  // A glance only reads, and so need not wait for an exclusive permit to end.
  // An urgent permit does not wait behind those that want to exclude. Destructors take one: their
  // thread may hold a lock, such as Python's, that an open request needs in order to end.
  // A save's permit waits behind them only while no request is open, since the thread that has the
  // request may be waiting for the save.
  enum Kind : std::uint8_t { kOrdinary, kUrgent, kGlance, kForSaving };

  // Throws Error in a forked child.
  explicit Permit(Permits& permits, Kind kind = kOrdinary);
  // For a call that changes a model's weights or state, and so first waits for its saves.
  Permit(Permits& permits, std::shared_mutex& saving);
  Permit(const Permit&) = delete;
  Permit& operator=(const Permit&) = delete;
  ~Permit();

  // Runs `work`, which may use only what is thread-safe. No extent changes its home meanwhile.
  template <typename Work>
  auto wait(const Work& work) {
    const Absence absence(*this);
    return work();
  }

  // Ends the permit for the length of `work`, which must not throw, and then takes an ordinary one.
  template <typename Work>
  auto stand_aside(const Work& work) {
    leave();
    const auto result = work();
    enter(kOrdinary);
    return result;
  }

  // For moving homes. Lets other threads finish their waits and their request, and then admits only
  // glances until this permit ends. What was read before may have changed.
  void exclude_others();

  // A request for records spans several permits of one thread. Only one is open at a time, so this
  // waits for another thread's. Throws Error if this thread has one open that cannot give way.
  // `give_way` ends the request early, when its own thread wants another or wants to exclude.
  void begin_request(std::function<void(Permit&)> give_way = {});
  // Ends this thread's request, if it has one that can give way.
  void interrupt_request();
  void end_request();
  [[nodiscard]] bool is_any_request_open() const {
    return permits_.requester_ != std::thread::id();
  }

 private:
  class Absence {
   public:
    explicit Absence(Permit& permit);
    Absence(const Absence&) = delete;
    Absence& operator=(const Absence&) = delete;
    ~Absence();

   private:
    Permit& permit_;
  };

  void refuse_forked_child() const;
  void enter(Kind kind);
  void leave();

  Permits& permits_;
  std::shared_lock<std::shared_mutex> change_;
  std::unique_lock<std::mutex> lock_;
  bool is_exclusive_ = false;
};

}  // namespace overspill
