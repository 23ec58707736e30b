#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace overspill {

// Divides the bytes that a product reads from RAM between the GPU, which reads them over the link,
// and the host's cores, so that both finish together. It learns their rates from earlier products.
class Balance {
 public:
  // How many of `units` equal parts the GPU should take.
  [[nodiscard]] std::size_t for_gpu(std::size_t units) const {
    const double even = static_cast<double>(units) * link_share();
    const double fewer = std::floor(even);
    const bool more_is_sooner = (fewer + 1) * link_ < (static_cast<double>(units) - fewer) * cores_;
    return static_cast<std::size_t>(fewer) + (more_is_sooner ? 1 : 0);
  }

  [[nodiscard]] double link_share() const { return cores_ / (cores_ + link_); }
  [[nodiscard]] double link_seconds(std::size_t bytes) const {
    return static_cast<double>(bytes) * link_;
  }

  void note_link(std::size_t bytes, double seconds) { learn(link_, bytes, seconds); }
  void note_cores(std::size_t bytes, double seconds) { learn(cores_, bytes, seconds); }

 private:
  static void learn(double& cost, std::size_t bytes, double seconds) {
    // One that is given nothing is thought better of, so that it is tried again in the end.
    const double measured = bytes > 0 ? seconds / static_cast<double>(bytes) : 0.97 * cost;
    // A thread that lost its core for a while says little of the next product.
    cost += (std::clamp(measured, cost / 2, 2 * cost) - cost) / 16;
  }

  // Seconds for a byte. They start at a desktop's.
  double link_ = 1 / 25e9;
  double cores_ = 1 / 50e9;
};

}  // namespace overspill
