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

  StackReader(Mover& mover, Place::Kind slot_kind, std::string name, std::vector<Stack> stacks)
      : mover_(mover), slot_kind_(slot_kind), name_(std::move(name)), stacks_(std::move(stacks)) {}

  void read(std::vector<Target> targets, Arrived arrived) override;
  [[nodiscard]] const std::vector<Stack>& stacks() const { return stacks_; }
  // Where in its slot each part of the record is.
  [[nodiscard]] std::vector<std::byte*> parts_of(const Target& target) const;

 private:
  Mover& mover_;
  Place::Kind slot_kind_;
  std::string name_;
  std::vector<Stack> stacks_;
};

}  // namespace overspill
