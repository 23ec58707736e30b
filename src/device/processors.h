#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "base/system.h"
#include "base/workers.h"
#include "device/gpu.h"
#include "io/backend.h"
#include "kernels/cpu_kernels.h"
#include "trace/recorder.h"

namespace overspill {

using RamGauge = std::function<HostMemory()>;

// The hardware that a pool runs on. Tests put in parts that fail, or finish late.
struct Hardware {
  // The real machine, computing on CUDA device `gpu_ordinal` or else on the CPU.
  static Hardware detect(std::optional<int> gpu_ordinal);

  std::unique_ptr<Gpu> gpu;  // Null without one.
  std::unique_ptr<IoBackend> io;
  Caching caching = Caching::kDirectIfPossible;
  const CpuKernels* kernels = nullptr;
  std::size_t threads = 1;
  RamGauge measure_ram = [] { return host_memory(); };
};

// The processors, and the operations that differ between computing on a GPU and on the CPU.
// Thread-safe.
class Processors {
 public:
  Processors(std::unique_ptr<Gpu> gpu, const CpuKernels& kernels, std::size_t threads,
             RamGauge measure_ram = Hardware().measure_ram);

  [[nodiscard]] Gpu* gpu() const { return gpu_.get(); }
  [[nodiscard]] Tier compute_tier() const { return gpu_ ? Tier::kGpu : Tier::kRam; }
  [[nodiscard]] const CpuKernels& kernels() const { return kernels_; }
  [[nodiscard]] HostMemory measure_ram() const { return measure_ram_(); }
  Workers& workers() { return workers_; }
  Recorder& recorder() { return recorder_; }

  // As those of Gpu, but without a GPU they finish before they return.
  void copy_on(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes);
  void fence(Stream stream, Done done);
  void accumulate(Stream stream, DType dtype, const AccumulateArgs& args, SumDone done);
  void decode(Stream stream, const RowsToDecode& rows);
  void multiply(Stream stream, std::span<const MatrixProducts> all);
  void run(Stream stream, DType dtype, const LayerWork& work);
  void apply_neurons(Stream stream, DType dtype, const element::NeuronArgs& args);

  // Gpu::copy_each, on the timeline as `name`. It needs a GPU.
  void copy_across(Direction direction, std::vector<Copy> copies, std::string_view name, Done done);

  // Blocks until the work queued on `stream` has finished.
  void synchronize(Stream stream);

 private:
  Recorder recorder_;
  const CpuKernels& kernels_;
  std::unique_ptr<Gpu> gpu_;
  RamGauge measure_ram_;
  Workers workers_;
};

}  // namespace overspill
