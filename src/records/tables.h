#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/types.h"

namespace overspill {

// One ReLU layer's neurons in a pack. A record is two or three vectors, end to end: the neuron's
// row of the first matrix, its row of a gated layer's second one, and its column of the last.
struct PackedNeurons {
  std::string path;
  std::uint64_t offset_bytes = 0;
  std::size_t stride_bytes = 0;
  std::size_t width = 0;  // Of a vector, in elements.
  DType dtype = DType::kFloat32;
  bool gated = false;
  // Otherwise the caller multiplies by the first matrix, and its vectors are not read.
  bool predicted = false;
  std::vector<std::uint32_t> checksums{};  // Of each vector.

  [[nodiscard]] std::size_t vector_bytes() const { return width * size_of(dtype); }
  [[nodiscard]] std::size_t vectors() const { return gated ? 3 : 2; }
  [[nodiscard]] std::size_t skipped_vectors() const { return predicted ? 0 : 1; }
  // What is read of each record.
  [[nodiscard]] std::size_t wanted_bytes() const {
    return (vectors() - skipped_vectors()) * vector_bytes();
  }
};

// A layer of which each token needs only a few records: experts, or neurons.
struct RecordTable {
  std::string name;
  std::size_t records = 0;
  std::size_t records_per_token = 0;  // Roughly.
  // Record i is the i-th equal part of each of these, unless a pack stands in for them.
  std::vector<ParameterId> weights{};
  std::optional<PackedNeurons> pack{};
  // Other weights that the pack is right for only while they are unchanged.
  std::vector<ParameterId> assumed{};
  // A matrix with a row for each expert, whose product with the layer's input roughly ranks them.
  std::optional<ParameterId> router{};
};

// What a model that generates uses less than wholly for each token. While passes need no
// gradients, a pool that is told this arranges itself to move as few bytes as it can.
struct Decoding {
  std::vector<ParameterId> looked_up{};    // Embedding tables.
  std::vector<ParameterId> prompt_only{};  // Such as an encoder's.
  std::vector<RecordTable> tables{};
  // Whether the caller makes split passes, and the matrices that it then has the engine multiply.
  bool can_split = false;
  std::vector<ParameterId> multiplied{};
};

// With more tokens, the GPU is the faster even though it must fetch every weight.
inline constexpr std::size_t kMostSplitTokens = 16;
// A smaller matrix crosses the link in less time than it takes to ask the host for a product.
inline constexpr std::size_t kLeastSplitBytes = std::size_t{1} << 20;

// Tokens on their way through a packed layer. All is fp32, contiguous, and where the engine
// computes.
struct NeuronPass {
  std::size_t tokens = 0;
  const float* inputs = nullptr;
  // For each token and neuron, its value before the ReLU, or a prediction. It may be overwritten.
  float* scores = nullptr;
  const float* first_bias = nullptr;  // Either may be null.
  const float* up_bias = nullptr;
  void* outputs = nullptr;  // Added to. On a GPU they are doubles.
};

}  // namespace overspill
