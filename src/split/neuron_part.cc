#include "split/neuron_part.h"

#include <algorithm>

#include "base/bytes.h"

namespace overspill {
namespace {

// Each task's totals have to be zeroed, and added up.
constexpr std::size_t kLeastNeuronsPerTask = 4;

}  // namespace

void NeuronPart::begin(DType dtype, const NeuronArgs& args) {
  dtype_ = dtype;
  args_ = args;
  for (std::vector<double>& each : totals_) {
    each.clear();
    each.reserve(std::size_t{args.tokens} * args.width);  // A task must not throw.
  }
}

void NeuronPart::add(std::span<const element::Neuron> neurons) {
  const std::size_t tasks = std::min(crew_.size(), ceil_div(neurons.size(), kLeastNeuronsPerTask));
  crew_.run(tasks, [&](std::size_t task) {
    const std::size_t first = neurons.size() * task / tasks;
    const std::size_t stop = neurons.size() * (task + 1) / tasks;
    totals_[task].resize(std::size_t{args_.tokens} * args_.width);
    add_neurons_exactly(kernels_, dtype_, args_, neurons.subspan(first, stop - first),
                        totals_[task].data());
  });
}

void NeuronPart::finish() {
  const std::size_t count = std::size_t{args_.tokens} * args_.width;
  auto* outputs = static_cast<double*>(args_.outputs);
  crew_.run(crew_.size(), [&](std::size_t task) {
    const std::size_t first = count * task / crew_.size();
    const std::size_t stop = count * (task + 1) / crew_.size();
    std::fill(outputs + first, outputs + stop, 0);
    for (const std::vector<double>& each : totals_) {
      for (std::size_t i = first; i < std::min(stop, each.size()); ++i) outputs[i] += each[i];
    }
  });
}

}  // namespace overspill
