#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace overspill {

enum class Tier : std::uint8_t { kGpu, kRam, kDisk };

// An encoded weight is kept as bytes, which are never converted, changed or trained.
enum class DType : std::uint8_t { kFloat32, kBFloat16, kFloat16, kByte };

constexpr std::size_t size_of(DType dtype) {
  if (dtype == DType::kByte) return 1;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// A CUstream: the queue on which the caller computes. Ignored without a GPU.
using Stream = std::uintptr_t;

// A parameter's position in the list that its model was made from, or has been given since.
using ParameterId = std::size_t;

// Memory that the caller owns, in RAM or on the engine's GPU.
struct Address {
  void* pointer = nullptr;
  Tier tier = Tier::kRam;
};

// What the engine keeps of a parameter between steps. The extra bits complete the fp32 master:
// its low halves for bf16, all of it for fp16, and nothing for fp32.
enum class Field : std::uint8_t { kWeight, kExpAvg, kExpAvgSq, kMasterExtra };

// What one section of a checkpoint holds: a field of some parameters, end to end, or if there are
// none, the caller's own memory.
struct Values {
  std::string name;
  std::vector<ParameterId> ids{};
  Field field = Field::kWeight;
  Address address{};
  std::size_t bytes = 0;  // At `address`.
  // For restoring one rank's shard: the bytes of the section around it are checked, and dropped.
  std::size_t bytes_before = 0;
  std::size_t bytes_after = 0;
};

// A run of bytes in a checkpoint.
struct Section {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::uint32_t checksum = 0;
};

// Consecutive elements in a file, at any alignment. The engine never writes to the file.
struct FileRange {
  std::string path;
  std::uint64_t offset_bytes = 0;
  std::size_t elements = 0;
  DType dtype = DType::kFloat32;
  // With no path, the range is of these four bytes. A file may have a number only as text.
  float constant = 0;
};

struct ParameterSpec {
  std::string name;
  std::size_t elements = 0;
  DType dtype = DType::kFloat32;
  // The initial values, laid end to end and converted to `dtype` as they are read.
  std::vector<FileRange> source{};
  // The caller keeps the weight and gradient, and the engine holds only optimizer state.
  bool external = false;
};

// Unset budgets are sized from what the machine has free.
struct Budgets {
  std::optional<std::size_t> gpu_bytes{};
  std::optional<std::size_t> ram_bytes{};
  // Scratch is striped over these. If empty, a cache folder is used once something spills.
  std::vector<std::string> disk_folders{};
};

// How large a forward pass is. Only ratios between passes matter.
struct Pass {
  double elements = 0;  // Of its inputs.
  double pairs = 0;     // Elements times the length of their sequences, for attention.
  bool with_gradients = false;
};

// One parameter's hyperparameters for one step, as torch.optim.AdamW defines them.
struct AdamWStep {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;
  std::int64_t step = 1;   // Counts from 1.
  bool continues = false;  // Uses the existing state even in step 1.
};

}  // namespace overspill
