#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/done.h"
#include "base/types.h"
#include "kernels/cpu_kernels.h"
#include "kernels/encoded.h"
#include "kernels/layer_work.h"
#include "kernels/mailbox.h"
#include "kernels/neurons.h"

namespace overspill {

enum class Direction : std::uint8_t { kToGpu, kFromGpu };

using SumDone = std::function<void(double sum_of_squares, std::exception_ptr)>;

struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t bytes = 0;
};

struct GpuMemory {
  std::size_t total_bytes = 0;
  std::size_t free_bytes = 0;
};

// A GPU. Thread-safe. Callbacks come from its own threads, never from inside the call, and carry
// any failure of the work. They must all have been called before it is destroyed.
class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  // Whether its memory is the host's.
  [[nodiscard]] virtual bool shares_ram() const = 0;
  [[nodiscard]] virtual GpuMemory memory() const = 0;
  // The most that this whole process held at any call of `memory` or `free`, or holds now.
  [[nodiscard]] virtual std::size_t process_peak_bytes() const = 0;

  // Returns null when memory has run out.
  virtual std::byte* allocate(std::size_t bytes) = 0;
  virtual void free(std::byte* data) noexcept = 0;
  // Makes host memory fit for asynchronous copies. Returns false if the system refuses.
  virtual bool pin(std::byte* data, std::size_t bytes) = 0;
  virtual void unpin(std::byte* data) noexcept = 0;

  // Where kernels find these bytes of RAM, or null if they are not pinned. It never waits.
  [[nodiscard]] virtual const std::byte* reach(const std::byte* data, std::size_t bytes) const = 0;

  // Copies in one direction finish in order. One copy must not span two pinned ranges.
  virtual void copy(Direction direction, std::byte* to, const std::byte* from, std::size_t bytes,
                    Done done) = 0;
  // As many calls of `copy`, or none, with one callback after the last.
  virtual void copy_each(Direction direction, std::vector<Copy> copies, Done done) = 0;
  // Within the GPU or to it, queued on `stream`. Throws Error.
  virtual void copy_on(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  // Calls back once the work now queued on `stream` has finished.
  virtual void fence(Stream stream, Done done) = 0;
  // Blocks until then, with less delay than a fence. Throws Error.
  virtual void synchronize(Stream stream) = 0;
  // Queued on `stream`, behind the work that makes the addend.
  virtual void accumulate(Stream stream, DType dtype, const AccumulateArgs& args, SumDone done) = 0;
  // These two are queued on `stream`. They throw Error.
  virtual void decode(Stream stream, const RowsToDecode& rows) = 0;
  virtual void multiply(Stream stream, std::span<const MatrixProducts> all) = 0;
  // These four also only launch kernels on `stream`, and so can be captured. They throw Error.
  virtual void apply_neurons(Stream stream, DType dtype, const element::NeuronArgs& args) = 0;
  virtual void multiply_pairs(Stream stream, const PairProducts& products) = 0;
  virtual void multiply_dense(Stream stream, const DenseProducts& products) = 0;
  virtual void run(Stream stream, DType dtype, const LayerWork& work) = 0;
  // See kernels/mailbox.h. The mailbox is at one address for host and GPU. All three throw Error.
  virtual element::Mailbox& mailbox() = 0;
  virtual void ask(Stream stream, const element::AskArgs& args) = 0;
  virtual void collect(Stream stream, const element::CollectArgs& args) = 0;
  // Copies pinned RAM to the GPU beside all streams, and then sets the mailbox's `carried` to
  // `number`. That is far sooner than a callback could come. Both throw Error.
  virtual void carry(std::span<const Copy> copies, element::U32 number) = 0;
  virtual void await_carried() = 0;
  // Runs beside the caller's streams, in no order with them.
  virtual void adamw(DType dtype, const AdamWArgs& args, Done done) = 0;
};

// Opens CUDA device `ordinal` in its primary context, which PyTorch shares. Throws Error.
std::unique_ptr<Gpu> open_cuda_gpu(int ordinal);

}  // namespace overspill
