#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

namespace overspill {

class Turn;

// Decides which thread may work on a pool and its models.
class Turns {
 public:
  [[nodiscard]] bool in_forked_child() const { return getpid() != process_; }

 private:
  friend class Turn;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t waiting_ = 0;    // Turns that are inside `wait`.
  std::size_t excluding_ = 0;  // Turns that are waiting to become exclusive.
  bool is_exclusive_ = false;
  std::thread::id requester_;
  std::function<void(Turn&)> give_way_;
  pid_t process_ = getpid();
};

// One call's right to read and change a pool's state. It is given up while the call waits for I/O,
// so that other threads go on meanwhile. A thread has one at a time.
class Turn {
 public:
  // A glance only reads, and so need not wait for an exclusive turn to end.
  // An urgent turn does not wait behind those that want to exclude. Destructors take one: their
  // thread may hold a lock, such as Python's, that an open request needs in order to end.
  enum Kind : std::uint8_t { kOrdinary, kUrgent, kGlance };

  // Throws Error in a forked child.
  explicit Turn(Turns& turns, Kind kind = kOrdinary);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  // Runs `work`, which may use only what is thread-safe. No extent changes its home meanwhile.
  template <typename Work>
  auto wait(const Work& work) {
    const Absence absence(*this);
    return work();
  }

  // Ends the turn for the length of `work`, which must not throw, and then takes an ordinary one.
  template <typename Work>
  auto stand_aside(const Work& work) {
    leave();
    const auto result = work();
    enter(kOrdinary);
    return result;
  }

  // For moving homes. Lets other threads finish their waits and their request, and then admits only
  // glances until this turn ends. What was read before may have changed.
  void exclude_others();

  // A request for records spans several turns of one thread. Only one is open at a time, so this
  // waits for another thread's. Throws Error if this thread has one open that cannot give way.
  // `give_way` ends the request early, when its own thread wants another or wants to exclude.
  void begin_request(std::function<void(Turn&)> give_way = {});
  // Ends this thread's request, if it has one that can give way.
  void interrupt_request();
  void end_request();
  [[nodiscard]] bool is_any_request_open() const { return turns_.requester_ != std::thread::id(); }

 private:
  class Absence {
   public:
    explicit Absence(Turn& turn);
    Absence(const Absence&) = delete;
    Absence& operator=(const Absence&) = delete;
    ~Absence();

   private:
    Turn& turn_;
  };

  void enter(Kind kind);
  void leave();

  Turns& turns_;
  std::unique_lock<std::mutex> lock_;
  bool is_exclusive_ = false;
};

}  // namespace overspill
