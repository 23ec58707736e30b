#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace overspill {

// The experts that a layer is expected to choose, and how often such guesses have been right.
class Guesses {
 public:
  // Guesses the `count` experts with the highest scores.
  void make(std::span<const float> scores, std::size_t count);
  // Learns from what that layer then chose.
  void judge(std::span<const long long> choices);

  // The likeliest first.
  [[nodiscard]] std::span<const std::size_t> all() const { return experts_; }
  // The first few, which are right so often that it pays to move them.
  [[nodiscard]] std::span<const std::size_t> safe() const;

 private:
  std::vector<std::size_t> experts_;
  std::vector<double> shares_right_;  // By rank.
};

}  // namespace overspill
