#include "engine/permit.h"

#include <utility>

#include "overspill/error.h"

namespace overspill {

bool Permits::is_anyone_excluding() {
  const std::scoped_lock lock(mutex_);
  return excluding_ > 0;
}

Permit::Permit(Permits& permits, Kind kind) : permits_(permits) {
  refuse_forked_child();
  enter(kind);
}

Permit::Permit(Permits& permits, std::shared_mutex& saving)
    : permits_(permits), change_(saving, std::defer_lock) {
  refuse_forked_child();
  change_.lock();
  enter(kOrdinary);
}

void Permit::refuse_forked_child() const {
  if (permits_.in_forked_child()) {
    throw Error(
        "an offloaded model cannot be used in a forked process, such as a DataLoader worker. "
        "Use it in the process that made it.");
  }
}

Permit::~Permit() { leave(); }

void Permit::enter(Kind kind) {
  lock_ = std::unique_lock(permits_.mutex_);
  // Busy threads would never all be done waiting at once, so those that want to exclude go first.
  permits_.changed_.wait(lock_, [&] {
    const bool goes_first = kind == kUrgent || (kind == kForSaving && is_any_request_open());
    return kind == kGlance || permits_.requester_ == std::this_thread::get_id() ||
           (!permits_.is_exclusive_ && (goes_first || permits_.excluding_ == 0));
  });
}

void Permit::leave() {
  if (std::exchange(is_exclusive_, false)) {
    permits_.is_exclusive_ = false;
    permits_.changed_.notify_all();
  }
  lock_ = {};
}

void Permit::exclude_others() {
  if (is_exclusive_) return;
  interrupt_request();
  ++permits_.excluding_;
  permits_.changed_.wait(lock_, [this] {
    return !permits_.is_exclusive_ && permits_.waiting_ == 0 &&
           (!is_any_request_open() || permits_.requester_ == std::this_thread::get_id());
  });
  --permits_.excluding_;
  is_exclusive_ = permits_.is_exclusive_ = true;
}

void Permit::interrupt_request() {
  if (permits_.requester_ != std::this_thread::get_id()) return;
  if (const auto give_way = std::exchange(permits_.give_way_, {})) give_way(*this);
}

void Permit::begin_request(std::function<void(Permit&)> give_way) {
  interrupt_request();
  if (permits_.requester_ == std::this_thread::get_id()) {
    throw Error("a layer cannot ask for records while it is being given another layer's");
  }
  permits_.changed_.wait(lock_,
                         [this] { return !permits_.is_exclusive_ && !is_any_request_open(); });
  permits_.requester_ = std::this_thread::get_id();
  permits_.give_way_ = std::move(give_way);
  if (permits_.excluding_ > 0) permits_.changed_.notify_all();
}

void Permit::end_request() {
  permits_.requester_ = {};
  permits_.give_way_ = {};
  permits_.changed_.notify_all();
}

Permit::Absence::Absence(Permit& permit) : permit_(permit) {
  ++permit.permits_.waiting_;
  permit.lock_.unlock();
}

Permit::Absence::~Absence() {
  permit_.lock_.lock();
  if (--permit_.permits_.waiting_ == 0) permit_.permits_.changed_.notify_all();
}

}  // namespace overspill
