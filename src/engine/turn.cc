#include "engine/turn.h"

#include <utility>

#include "overspill/error.h"

namespace overspill {

Turn::Turn(Turns& turns, Kind kind) : turns_(turns) {
  if (turns.in_forked_child()) {
    throw Error(
        "an offloaded model cannot be used in a forked process, such as a DataLoader worker. "
        "Use it in the process that made it.");
  }
  enter(kind);
}

Turn::~Turn() { leave(); }

void Turn::enter(Kind kind) {
  lock_ = std::unique_lock(turns_.mutex_);
  // Busy threads would never all be done waiting at once, so those that want to exclude go first.
  turns_.changed_.wait(lock_, [&] {
    return kind == kGlance || turns_.requester_ == std::this_thread::get_id() ||
           (!turns_.is_exclusive_ && (kind == kUrgent || turns_.excluding_ == 0));
  });
}

void Turn::leave() {
  if (std::exchange(is_exclusive_, false)) {
    turns_.is_exclusive_ = false;
    turns_.changed_.notify_all();
  }
  lock_ = {};
}

void Turn::exclude_others() {
  if (is_exclusive_) return;
  interrupt_request();
  ++turns_.excluding_;
  turns_.changed_.wait(lock_, [this] {
    return !turns_.is_exclusive_ && turns_.waiting_ == 0 &&
           (!is_any_request_open() || turns_.requester_ == std::this_thread::get_id());
  });
  --turns_.excluding_;
  is_exclusive_ = turns_.is_exclusive_ = true;
}

void Turn::interrupt_request() {
  if (turns_.requester_ != std::this_thread::get_id()) return;
  if (const auto give_way = std::exchange(turns_.give_way_, {})) give_way(*this);
}

void Turn::begin_request(std::function<void(Turn&)> give_way) {
  interrupt_request();
  if (turns_.requester_ == std::this_thread::get_id()) {
    throw Error("a layer cannot ask for records while it is being given another layer's");
  }
  turns_.changed_.wait(lock_, [this] { return !turns_.is_exclusive_ && !is_any_request_open(); });
  turns_.requester_ = std::this_thread::get_id();
  turns_.give_way_ = std::move(give_way);
}

void Turn::end_request() {
  turns_.requester_ = {};
  turns_.give_way_ = {};
  turns_.changed_.notify_all();
}

Turn::Absence::Absence(Turn& turn) : turn_(turn) {
  ++turn.turns_.waiting_;
  turn.lock_.unlock();
}

Turn::Absence::~Absence() {
  turn_.lock_.lock();
  if (--turn_.turns_.waiting_ == 0) turn_.turns_.changed_.notify_all();
}

}  // namespace overspill
