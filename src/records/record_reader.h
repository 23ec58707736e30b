#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <span>
#include <vector>

namespace overspill {

// Brings one table's records from their home to where the engine computes. Thread-safe.
class RecordReader {
 public:
  struct Target {
    std::size_t record = 0;
    std::byte* slot = nullptr;
  };
  // Called from another thread, as targets are filled or fail, until each has been named once.
  using Arrived = std::function<void(std::span<const Target>, std::exception_ptr)>;

  virtual ~RecordReader() = default;

  // `targets` are in the order of their records.
  virtual void read(std::vector<Target> targets, Arrived arrived) = 0;
};

}  // namespace overspill
