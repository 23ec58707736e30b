#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace overspill {

// In bytes a second. They stand for the real ones until those have been measured.
inline constexpr double kDesktopLinkRate = 25e9;
inline constexpr double kDesktopCoresRate = 50e9;

// The seconds that a byte takes, as learnt from recent work.
class ByteCost {
 public:
  explicit ByteCost(double bytes_per_second) : seconds_(1 / bytes_per_second) {}

  [[nodiscard]] double seconds() const { return seconds_; }

  void learn(std::size_t count, double seconds) {
    // One that is given nothing is thought better of, so that it is tried again in the end.
    if (count == 0) {
      seconds_ *= 0.998;
      return;
    }
    const auto bytes = static_cast<double>(count);
    usual_bytes_ = usual_bytes_ > 0 ? usual_bytes_ + (bytes - usual_bytes_) / kMemory : bytes;
    // A thread that lost its core for a while says little of the next product. Nor does a small
    // job, whose time is mostly its start.
    const double measured = std::clamp(seconds / bytes, seconds_ / 2, 2 * seconds_);
    seconds_ += (measured - seconds_) * bytes / usual_bytes_ / kMemory;
  }

 private:
  static constexpr double kMemory = 16;

  double seconds_;
  double usual_bytes_ = 0;
};

// Divides the bytes that a product reads from RAM between the GPU, which reads them over the link,
// and the host's cores, so that both finish together. It learns their rates from earlier products.
class Balance {
 public:
  // How many of `units` equal parts the GPU should take, if the link is still busy for as long as
  // it would take over `owed` of them.
  [[nodiscard]] std::size_t for_gpu(std::size_t units, double owed = 0) const {
    const double all = static_cast<double>(units) + owed;
    const double fewer = std::floor(std::max(all * link_share() - owed, 0.0));
    const bool more_is_sooner =
        (owed + fewer + 1) * link_.seconds() < (all - owed - fewer) * cores_.seconds();
    return static_cast<std::size_t>(fewer) + (more_is_sooner ? 1 : 0);
  }

  [[nodiscard]] double link_share() const {
    return cores_.seconds() / (cores_.seconds() + link_.seconds());
  }
  [[nodiscard]] double link_seconds(std::size_t bytes) const {
    return static_cast<double>(bytes) * link_.seconds();
  }

  void note_link(std::size_t bytes, double seconds) { link_.learn(bytes, seconds); }
  void note_cores(std::size_t bytes, double seconds) { cores_.learn(bytes, seconds); }

 private:
  ByteCost link_{kDesktopLinkRate};
  ByteCost cores_{kDesktopCoresRate};
};

}  // namespace overspill
