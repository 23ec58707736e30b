#pragma once

#include <string>
#include <utility>
#include <vector>

#include "records/record_reader.h"
#include "store/mover.h"

namespace overspill {

// Reads records that are parts of weights, such as one expert's matrices.
class StackReader final : public RecordReader {
 public:
  struct Stack {
    Place home;
    std::size_t part_bytes = 0;
    std::size_t offset_in_slot = 0;
  };

  StackReader(Mover& mover, Tier compute_tier, std::string name, std::vector<Stack> stacks)
      : mover_(mover),
        compute_tier_(compute_tier),
        name_(std::move(name)),
        stacks_(std::move(stacks)) {}

  void read(std::vector<Target> targets, Arrived arrived) override;

 private:
  Mover& mover_;
  Tier compute_tier_;
  std::string name_;
  std::vector<Stack> stacks_;
};

}  // namespace overspill
