#include "kernels/products.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/bytes.h"

namespace overspill {
namespace {

// Less than this is not worth another thread.
constexpr std::size_t kLeastTaskElements = 64 * kKiB;
constexpr std::size_t kColumnsPerTask = 256;
constexpr std::size_t kLookAheadBytes = 4 * kKiB;

// PyTorch's OpenMP threads spin between its operators, and would take turns with ours. So where the
// process has OpenMP, its threads do the work. `task` must not throw.
void run_tasks(Workers& threads, std::size_t count, const std::function<void(std::size_t)>& task) {
  using Parallel = void (*)(void (*)(void*), void* argument, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel == nullptr || count < 2) return threads.parallel_for(count, task);
  std::atomic<std::size_t> next = 0;
  auto take_tasks = [&] {
    for (std::size_t index = next++; index < count; index = next++) task(index);
  };
  parallel([](void* take) { (*static_cast<decltype(take_tasks)*>(take))(); }, &take_tasks, 0, 0);
}

// Calls `body` for each index below `count`, each of which takes about `elements` of work.
template <typename Body>
void spread(Workers& threads, std::size_t count, std::size_t elements, const Body& body) {
  const std::size_t step = ceil_div(kLeastTaskElements, std::max<std::size_t>(elements, 1));
  run_tasks(threads, ceil_div(count, step), [&](std::size_t task) {
    for (std::size_t i = task * step; i < std::min(count, (task + 1) * step); ++i) body(i);
  });
}

const std::byte* skip(const void* values, DType dtype, std::size_t elements) {
  return static_cast<const std::byte*>(values) + elements * size_of(dtype);
}

}  // namespace

void multiply(const CpuKernels& kernels, Workers& threads, const MatrixProducts& products) {
  const DType dtype = products.dtype;
  const std::size_t columns = products.columns;
  std::vector<float> inputs(products.matrices.size() * columns);
  std::vector<float> outputs(products.matrices.size() * products.rows);
  kernels.convert(DType::kFloat32, inputs.data(), products.vector_dtype, products.inputs,
                  inputs.size());
  spread(threads, outputs.size(), columns, [&](std::size_t i) {
    const std::size_t matrix = i / products.rows;
    const std::byte* row = skip(products.matrices[matrix], dtype, i % products.rows * columns);
    outputs[i] = kernels.dot(dtype, row, &inputs[matrix * columns], columns, row + kLookAheadBytes);
  });
  kernels.convert(products.vector_dtype, products.outputs, DType::kFloat32, outputs.data(),
                  outputs.size());
}

void apply_neurons(const CpuKernels& kernels, Workers& threads, DType dtype,
                   const NeuronArgs& args) {
  const std::size_t width = args.width;
  const std::size_t last = element::last_vector(args);
  const auto score = [&](std::size_t token, std::size_t i) -> float& {
    return args.scores[token * args.layer_neurons + args.neurons[i]];
  };
  const auto values = [&](std::size_t i, std::size_t first) {
    return skip(args.records[std::min<std::size_t>(i, args.count - 1)], dtype, first);
  };
  spread(threads, args.count, args.tokens * last * width, [&](std::size_t i) {
    for (std::size_t token = 0; token < args.tokens; ++token) {
      score(token, i) = element::factor_of(args, args.neurons[i], score(token, i), [&](int vector) {
        return kernels.dot(dtype, values(i, vector * width), args.inputs + token * width, width,
                           values(i + 1, vector * width));
      });
    }
  });
  const std::size_t stretches = ceil_div(width, kColumnsPerTask);
  spread(threads, args.tokens * stretches, args.count * kColumnsPerTask, [&](std::size_t task) {
    const std::size_t token = task / stretches;
    const std::size_t first = task % stretches * kColumnsPerTask;
    const auto firing_from = [&](std::size_t i) {
      while (i < args.count && score(token, i) == 0) ++i;
      return i;
    };
    for (std::size_t i = firing_from(0), next = 0; i < args.count; i = next) {
      next = firing_from(i + 1);
      kernels.add_scaled(dtype, values(i, last * width + first), score(token, i),
                         args.outputs + token * width + first,
                         std::min(kColumnsPerTask, width - first),
                         values(next, last * width + first));
    }
  });
}

}  // namespace overspill
