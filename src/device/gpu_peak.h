#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

namespace overspill {

// The most of a card's memory that this process has been seen to hold. Thread-safe.
//
// The card's total use is quick to read, and the process's own is slow, so that is asked only when
// there may be a new peak. If it cannot be had, other processes' memory counts as this one's.
class GpuPeak {
 public:
  using OwnBytes = std::function<std::optional<std::size_t>()>;
  explicit GpuPeak(OwnBytes own_bytes) : own_bytes_(std::move(own_bytes)) {}

  void observe(std::size_t card_bytes);
  // Takes a last look, in case another process has made way for this one.
  std::size_t bytes(std::size_t card_bytes);

 private:
  void measure(std::size_t card_bytes);

  std::mutex mutex_;
  OwnBytes own_bytes_;  // Null once it has failed.
  std::size_t others_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

// What NVIDIA's management library says that this process holds on the card at a PCI address.
// Nothing if it is not installed, or does not list the process, as happens in containers and WSL.
std::optional<std::size_t> own_bytes_on_card(const std::string& pci_address);

}  // namespace overspill
