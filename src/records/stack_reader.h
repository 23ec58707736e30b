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

  StackReader(Processors& processors, Mover& mover, Place::Kind slot_kind, std::string name,
              std::vector<Stack> stacks)
      : processors_(processors),
        mover_(mover),
        slot_kind_(slot_kind),
        name_(std::move(name)),
        stacks_(std::move(stacks)) {}

  void read(std::vector<Target> targets, Arrived arrived) override;
  [[nodiscard]] const std::vector<Stack>& stacks() const { return stacks_; }
  // Whether reading is only copying from pinned RAM to the GPU.
  [[nodiscard]] bool only_crosses_the_link() const;
  // Where in its slot each part of the record is.
  [[nodiscard]] std::vector<std::byte*> parts_of(const Target& target) const;

 private:
  void copy_across(std::span<const Target> targets, const Arrived& arrived);

  Processors& processors_;
  Mover& mover_;
  Place::Kind slot_kind_;
  std::string name_;
  std::vector<Stack> stacks_;
};

}  // namespace overspill
