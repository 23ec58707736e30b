#include "kernels/neuron_products.h"

#include <algorithm>

#include "base/bytes.h"
#include "kernels/spread.h"

namespace overspill {
namespace {

constexpr std::size_t kColumnsPerTask = 256;

const std::byte* skip(const void* values, DType dtype, std::size_t elements) {
  return static_cast<const std::byte*>(values) + elements * size_of(dtype);
}

}  // namespace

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
                         static_cast<float*>(args.outputs) + token * width + first,
                         std::min(kColumnsPerTask, width - first),
                         values(next, last * width + first));
    }
  });
}

void add_neurons_exactly(const CpuKernels& kernels, DType dtype, const NeuronArgs& args,
                         std::span<const element::Neuron> neurons, double* totals) {
  const std::size_t width = args.width;
  for (std::size_t i = 0; i < neurons.size(); ++i) {
    const auto vector = [&](std::size_t at) { return skip(neurons[i].record, dtype, at * width); };
    const auto index = static_cast<element::U32>(neurons[i].index);
    for (std::size_t token = 0; token < args.tokens; ++token) {
      const float score = args.scores[token * args.layer_neurons + index];
      const float factor = element::factor_of(args, index, score, [&](std::size_t at) {
        return kernels.dot(dtype, vector(at), args.inputs + token * width, width, vector(at + 1));
      });
      if (factor == 0) continue;
      kernels.add_exactly(dtype, vector(element::last_vector(args)), factor, totals + token * width,
                          width, neurons[std::min(i + 1, neurons.size() - 1)].record);
    }
  }
}

}  // namespace overspill
