#include "split/crew.h"

#include <chrono>
#include <thread>
#include <utility>

#include "trace/recorder.h"

namespace overspill {
namespace {

constexpr std::size_t kPausesBetweenYields = 256;
// Longer than the gap between two tokens.
constexpr double kMostSpinSeconds = 0.004;
constexpr std::uint64_t kLowHalf = 0xffffffff;

}  // namespace

bool Spin::pause() {
  if (++pauses_ % kPausesBetweenYields != 0) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    return true;
  }
  std::this_thread::yield();
  if (pauses_ == kPausesBetweenYields) since_ = now_seconds();
  return now_seconds() - since_ < kMostSpinSeconds;
}

void Spin::pause_or_sleep() {
  if (!pause()) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

Crew::Crew(std::size_t threads) : stints_(threads), threads_("crew", threads - 1) {
  for (std::size_t own = 1; own < threads; ++own) threads_.submit([this, own] { serve(own); });
}

Crew::~Crew() {
  is_stopping_ = true;
  wake();
}

void Crew::wake() {
  ++bursts_;
  bursts_.notify_all();
}

void Crew::delegate(std::function<void()> errand) {
  errand_ = std::move(errand);
  has_errand_ = true;
  wake();
}

void Crew::run(std::size_t count, const std::function<void(std::size_t)>& task) {
  task_ = &task;
  unfinished_ = count;
  for (std::size_t i = 0; i < size(); ++i) {
    const std::size_t first = count * i / size();
    const std::size_t end = count * (i + 1) / size();
    stints_[i].indices.store(first | end << 32, std::memory_order_release);
  }
  wake();
  take_tasks(0);
  for (Spin spin; unfinished_ > 0;) spin.pause();
}

void Crew::serve(std::size_t own) {
  for (std::uint32_t seen = 0; !is_stopping_;) {
    for (Spin spin; bursts_ == seen;) {
      if (!spin.pause()) bursts_.wait(seen);
    }
    seen = bursts_;
    if (own + 1 == size() && has_errand_) {
      errand_();
      has_errand_ = false;
    }
    take_tasks(own);
  }
}

// Its own first, and then those of threads that are slow or have lost their core.
void Crew::take_tasks(std::size_t own) {
  for (std::size_t i = 0; i < stints_.size() && unfinished_ > 0; ++i) {
    std::atomic<std::uint64_t>& indices = stints_[(own + i) % stints_.size()].indices;
    std::size_t finished = 0;
    for (std::uint64_t left = indices; (left & kLowHalf) < left >> 32;) {
      if (!indices.compare_exchange_weak(left, left + 1)) continue;
      (*task_)(left++ & kLowHalf);
      ++finished;
    }
    if (finished > 0) unfinished_ -= finished;
  }
}

}  // namespace overspill
