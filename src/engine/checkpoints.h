#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/types.h"

namespace overspill {

class CheckpointReader;
class CheckpointWriter;
class Permit;
class PoolCore;
struct Member;

// Copies a model's weights and optimizer state to files, and back. A save holds up only calls that
// change this model, and a restore only those that use it.
class Checkpoints {
 public:
  Checkpoints(PoolCore& pool, Member& member) : pool_(pool), member_(member) {}

  // Streams the values into a checkpoint, and blocks. Without one, it only takes their checksums.
  // It first waits for all of the model's background writes, and throws if one has failed.
  std::vector<Section> save(std::span<const Values> values, CheckpointWriter* to, Stream stream);
  // Reads sections and keeps nothing. Throws FormatError if one is damaged.
  void verify(std::span<const std::string> names, std::span<const Section> sections,
              const CheckpointReader& from);
  // The reverse of `save`, for state that has been prepared. If it fails part of the way, using the
  // weights is an error until they are restored or written, and the state is gone.
  void restore(std::span<const Values> values, std::span<const Section> sections,
               const CheckpointReader& from, Stream stream);

  // A copy in host address space of one field of these parameters, end to end. Extra bits that are
  // not in use read as zero, which means the same when written back. The copy is backed by an
  // unnamed file in `folder` (by default, with the scratch), and takes almost no RAM. It has 8-bit
  // moments as bf16, while a checkpoint has their codes.
  std::shared_ptr<void> snapshot(std::span<const ParameterId> ids, Field field,
                                 const std::string& folder = "");

 private:
  void prepare_to_restore(std::span<const Values> values);
  std::shared_ptr<void> decoded_snapshot(Permit& permit, std::span<const ParameterId> ids,
                                         Field field, const std::string& folder);

  PoolCore& pool_;
  Member& member_;
};

}  // namespace overspill
