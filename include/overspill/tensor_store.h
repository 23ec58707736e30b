#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "overspill/error.h"
#include "overspill/report.h"

namespace overspill {

// Keeps a model's tensors, their gradients and their AdamW state on the GPU, in RAM and on disk,
// within byte budgets. Thread-safe: calls take turns. Throws Error and its subclasses. It cannot be
// used in a forked child.
class TensorStore {
 public:
  enum class Type : std::uint8_t { kFloat32, kBFloat16, kFloat16 };

  // Consecutive elements in a file, at any alignment. The file is never written, and must not
  // change while the store lives.
  struct Range {
    std::string path;
    std::uint64_t offset_bytes = 0;
    std::size_t elements = 0;
    Type type = Type::kFloat32;
  };

  struct Tensor {
    std::string name;
    std::size_t elements = 0;
    Type type = Type::kFloat32;
    // Its first values, end to end, converted to `type` as they are read. Without any, `write` it.
    std::vector<Range> source{};
    bool trainable = false;
  };

  // Tensors that are used together. Layers, and the tensors of each, are known by their positions.
  using Layer = std::vector<Tensor>;

  struct Options {
    // A budget that is not set is a share of what is free.
    std::optional<std::size_t> ram_bytes{};
    std::optional<std::size_t> gpu_bytes{};
    // For what changes and fits in neither. By default, a folder in the user's cache.
    std::vector<std::string> disk_folders{};
    // The CUDA device that the caller computes on. Without one, it computes in RAM.
    std::optional<int> gpu{};
  };

  // As torch.optim.AdamW defines them.
  struct AdamW {
    double lr = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-8;
    double weight_decay = 1e-2;
  };

  // The CUstream or cudaStream_t that the caller computes on. Ignored without a GPU.
  using Stream = void*;

  // A layer's tensors, to be read where the caller computes. Each stays there until the last copy
  // of its pointer is dropped, on any thread, and the work then queued on the stream has finished.
  using Lease = std::vector<std::shared_ptr<const void>>;

  // Checks the budgets and the files, then reads the tensors that fit in memory.
  TensorStore(const std::vector<Layer>& layers, const Options& options);
  // One that has been moved from can only be destroyed or assigned to.
  TensorStore(TensorStore&&) noexcept;
  TensorStore& operator=(TensorStore&&) noexcept;
  ~TensorStore();

  // Blocks until the layer is resident and up to date.
  [[nodiscard]] Lease wait(std::size_t layer, Stream stream = nullptr);
  // Starts fetching a layer, after those asked for earlier and as room allows, and returns. Without
  // it, the store fetches whatever followed the last time.
  void prefetch(std::size_t layer);

  // Blocking copies of a whole tensor, from and to the caller's RAM.
  void write(std::size_t layer, std::size_t tensor, const void* values, Stream stream = nullptr);
  void read(std::size_t layer, std::size_t tensor, void* values);

  // Adds to a trainable tensor's gradient. `values` have the tensor's type, are where the caller
  // computes, and must stay valid for the work now queued on the stream.
  void add_gradient(std::size_t layer, std::size_t tensor, const void* values,
                    Stream stream = nullptr);
  // The Euclidean norm of all the gradients together. Neither of these moves data.
  double gradient_norm(Stream stream = nullptr);
  void scale_gradients(double factor);
  void clear_gradients();
  // Starts updating the tensors that have a gradient, clears those gradients, and returns. Each
  // later `wait` waits for its own layer's update only. If any of them is leased, it blocks.
  void step(const AdamW& settings, Stream stream = nullptr);

  // Blocks until all background work has finished, and throws if any of it failed.
  void synchronize();
  [[nodiscard]] Report report() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace overspill
