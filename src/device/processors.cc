#include "device/processors.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/system.h"
#include "kernels/layer_work.h"
#include "kernels/neuron_products.h"

namespace overspill {
namespace {

// Fixed, so that sums are added in the same order on any number of threads.
constexpr std::size_t kAccumulateElements = 256 * kKiB;

}  // namespace

Hardware Hardware::detect(std::optional<int> gpu_ordinal) {
  Hardware hardware;
  hardware.kernels = &select_cpu_kernels();
  hardware.io = select_io_backend();
  hardware.caching = select_caching();
  hardware.threads = std::max<std::size_t>(usable_cores() / ranks_on_machine(), 1);
  if (gpu_ordinal) {
    hardware.gpu = open_cuda_gpu(*gpu_ordinal);
    // Leaves a core to the thread that feeds the GPU.
    if (hardware.threads > 2) --hardware.threads;
  }
  return hardware;
}

Processors::Processors(std::unique_ptr<Gpu> gpu, const CpuKernels& kernels, std::size_t threads,
                       RamGauge measure_ram)
    : kernels_(kernels),
      gpu_(std::move(gpu)),
      measure_ram_(std::move(measure_ram)),
      workers_("work", threads) {}

void Processors::copy_on(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) {
  if (gpu_) {
    gpu_->copy_on(stream, to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

void Processors::fence(Stream stream, Done done) {
  if (gpu_) {
    gpu_->fence(stream, std::move(done));
  } else {
    done(nullptr);
  }
}

void Processors::accumulate(Stream stream, DType dtype, const AccumulateArgs& args, SumDone done) {
  if (gpu_) {
    gpu_->accumulate(stream, dtype, args, std::move(done));
    return;
  }
  std::vector<double> sums(ceil_div(args.elements, kAccumulateElements));
  workers_.parallel_for(sums.size(), [&](std::size_t i) {
    const std::size_t begin = i * kAccumulateElements;
    const std::size_t end = std::min<std::size_t>(begin + kAccumulateElements, args.elements);
    sums[i] = kernels_.accumulate(dtype, args, begin, end);
  });
  done(std::accumulate(sums.begin(), sums.end(), 0.0), nullptr);
}

void Processors::decode(Stream stream, const RowsToDecode& rows) {
  if (gpu_) return gpu_->decode(stream, rows);
  overspill::decode(kernels_, workers_, rows);
}

void Processors::multiply(Stream stream, std::span<const MatrixProducts> all) {
  if (gpu_) return gpu_->multiply(stream, all);
  for (const MatrixProducts& each : all) overspill::multiply(kernels_, workers_, each);
}

void Processors::run(Stream stream, DType dtype, const LayerWork& work) {
  if (gpu_) return gpu_->run(stream, dtype, work);
  run_on_host(dtype, work);
}

void Processors::apply_neurons(Stream stream, DType dtype, const NeuronArgs& args) {
  if (gpu_) return gpu_->apply_neurons(stream, dtype, args);
  overspill::apply_neurons(kernels_, workers_, dtype, args);
}

void Processors::copy_across(Direction direction, std::vector<Copy> copies, std::string_view name,
                             Done done) {
  std::size_t bytes = 0;
  for (const Copy& copy : copies) bytes += copy.bytes;
  const Lane lane = direction == Direction::kToGpu ? Lane::kToDevice : Lane::kFromDevice;
  gpu_->copy_each(direction, std::move(copies),
                  recorder_.track(lane, name, bytes, std::move(done)));
}

void Processors::synchronize(Stream stream) {
  Waiter waiter;
  fence(stream, waiter.add());
  waiter.wait();
}

}  // namespace overspill
