// The interface that C++ programs get, on top of the internal one.

#include "overspill/tensor_store.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "engine/model.h"

namespace overspill {
namespace {

DType dtype_of(TensorStore::Type type) {
  if (type == TensorStore::Type::kBFloat16) return DType::kBFloat16;
  return type == TensorStore::Type::kFloat16 ? DType::kFloat16 : DType::kFloat32;
}

Stream number_of(TensorStore::Stream stream) { return reinterpret_cast<Stream>(stream); }

Model model_for(const std::vector<TensorStore::Layer>& layers, const TensorStore::Options& given) {
  ModelOptions options{.activations = Offloading::kNever};
  std::vector<ParameterSpec> specs;
  for (const TensorStore::Layer& layer : layers) {
    auto& block = options.blocks.emplace_back();
    for (const TensorStore::Tensor& tensor : layer) {
      // Far beyond any machine, and a negative count would wrap the sums of sizes around.
      if (tensor.elements > std::size_t{1} << 48) {
        throw Error(tensor.name + " cannot have " + std::to_string(tensor.elements) + " elements");
      }
      block.push_back(specs.size());
      specs.push_back({tensor.name, tensor.elements, dtype_of(tensor.type)});
      for (const TensorStore::Range& range : tensor.source) {
        specs.back().source.push_back(
            {range.path, range.offset_bytes, range.elements, dtype_of(range.type)});
      }
    }
  }
  return {Pool({{given.gpu_bytes, given.ram_bytes, given.disk_folders}, given.gpu}), specs,
          options};
}

AdamWStep checked_step(const TensorStore::AdamW& given) {
  const auto within = [](double value, double limit) { return value >= 0 && value < limit; };
  if (!within(given.lr, HUGE_VAL) || !within(given.eps, HUGE_VAL) ||
      !within(given.weight_decay, HUGE_VAL) || !within(given.beta1, 1) || !within(given.beta2, 1)) {
    throw Error(
        "AdamW's lr, eps and weight_decay must be finite and at least 0, and its betas at "
        "least 0 and below 1");
  }
  return {given.lr, given.beta1, given.beta2, given.eps, given.weight_decay};
}

}  // namespace

class TensorStore::State {
 public:
  struct Entry {
    ParameterId id = 0;
    std::string name;
    std::size_t bytes = 0;
    bool trainable = false;
    bool has_gradient = false;
    std::int64_t steps = 0;
  };

  State(const std::vector<Layer>& given, const Options& options)
      : model(model_for(given, options)) {
    std::vector<ParameterId> trainable;
    ParameterId id = 0;
    for (const Layer& layer : given) {
      auto& entries = layers_.emplace_back();
      for (const Tensor& tensor : layer) {
        if (tensor.trainable) trainable.push_back(id);
        entries.push_back({id++, tensor.name, tensor.elements * size_of(dtype_of(tensor.type)),
                           tensor.trainable});
      }
    }
    model.optimizer().prepare(trainable);
  }

  void check_layer(std::size_t layer) const {
    if (layer >= layers_.size()) throw Error("there is no layer " + std::to_string(layer));
  }

  // Of a tensor that is being copied to or from `values`.
  Entry& entry(std::size_t layer, std::size_t tensor, const void* values) {
    check_layer(layer);
    if (tensor >= layers_[layer].size()) {
      throw Error("layer " + std::to_string(layer) + " has no tensor " + std::to_string(tensor));
    }
    Entry& found = layers_[layer][tensor];
    if (values == nullptr) throw Error("the pointer given for " + found.name + " is null");
    return found;
  }

  std::vector<Entry*> with_gradients() {
    std::vector<Entry*> found;
    for (auto& layer : layers_) {
      for (Entry& each : layer) {
        if (each.has_gradient) found.push_back(&each);
      }
    }
    return found;
  }

  void clear_gradients() {
    for (Entry* each : with_gradients()) {
      model.gradients().clear(each->id);
      each->has_gradient = false;
    }
  }

  std::mutex mutex;
  Model model;
  std::vector<std::size_t> announced;  // Layers that were prefetched and not yet waited for.

 private:
  std::vector<std::vector<Entry>> layers_;
};

TensorStore::TensorStore(const std::vector<Layer>& layers, const Options& options)
    : state_(std::make_unique<State>(layers, options)) {}
TensorStore::TensorStore(TensorStore&&) noexcept = default;
TensorStore& TensorStore::operator=(TensorStore&&) noexcept = default;
TensorStore::~TensorStore() = default;

TensorStore::Lease TensorStore::wait(std::size_t layer, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  state_->check_layer(layer);
  const auto leases = state_->model.weights().fetch_block(layer, {number_of(stream)});
  // Whatever was announced before this layer has been skipped.
  auto& announced = state_->announced;
  const auto found = std::ranges::find(announced, layer);
  if (found != announced.end()) announced.erase(announced.begin(), found + 1);
  if (!announced.empty()) state_->model.weights().prefetch_blocks(announced);
  return {leases.begin(), leases.end()};
}

void TensorStore::prefetch(std::size_t layer) {
  const std::scoped_lock lock(state_->mutex);
  state_->check_layer(layer);
  std::vector<std::size_t> announced = state_->announced;
  if (std::ranges::count(announced, layer) == 0) announced.push_back(layer);
  state_->model.weights().prefetch_blocks(announced);
  state_->announced = std::move(announced);
}

void TensorStore::write(std::size_t layer, std::size_t tensor, const void* values, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  state_->model.weights().write(state_->entry(layer, tensor, values).id,
                                {const_cast<void*>(values)}, number_of(stream));
}

void TensorStore::read(std::size_t layer, std::size_t tensor, void* values) {
  const std::scoped_lock lock(state_->mutex);
  const State::Entry& entry = state_->entry(layer, tensor, values);
  std::memcpy(values, state_->model.checkpoints().snapshot({&entry.id, 1}, Field::kWeight).get(),
              entry.bytes);
}

void TensorStore::add_gradient(std::size_t layer, std::size_t tensor, const void* values,
                               Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  State::Entry& entry = state_->entry(layer, tensor, values);
  if (!entry.trainable) throw Error(entry.name + " is not trainable, so it takes no gradient");
  state_->model.gradients().accumulate(entry.id, values, number_of(stream));
  entry.has_gradient = true;
  if (!state_->announced.empty()) state_->model.weights().prefetch_blocks(state_->announced);
}

double TensorStore::gradient_norm(Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  double squares = 0;
  for (const State::Entry* entry : state_->with_gradients()) {
    squares += std::pow(state_->model.gradients().norm(entry->id, number_of(stream)), 2);
  }
  return std::sqrt(squares);
}

void TensorStore::scale_gradients(double factor) {
  const std::scoped_lock lock(state_->mutex);
  for (const State::Entry* entry : state_->with_gradients()) {
    state_->model.gradients().scale(entry->id, factor);
  }
}

void TensorStore::clear_gradients() {
  const std::scoped_lock lock(state_->mutex);
  state_->clear_gradients();
}

void TensorStore::step(const AdamW& settings, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  AdamWStep hyperparameters = checked_step(settings);
  const std::vector<State::Entry*> entries = state_->with_gradients();
  std::vector<ParameterStep> steps;
  for (const State::Entry* entry : entries) {
    hyperparameters.step = entry->steps + 1;
    steps.push_back({entry->id, hyperparameters});
  }
  if (steps.empty()) return;
  state_->model.optimizer().step(steps, number_of(stream));
  for (State::Entry* entry : entries) ++entry->steps;
  state_->clear_gradients();
  state_->announced.clear();
}

void TensorStore::synchronize() { state_->model.pool().synchronize(); }

Report TensorStore::report() const { return state_->model.report(); }

}  // namespace overspill
