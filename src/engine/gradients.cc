// Gradients: accumulating, scaling and measuring them.

#include <algorithm>
#include <cmath>

#include "engine/engine_impl.h"
#include "memory/resident_set.h"

namespace overspill {

Lease Engine::Impl::rewrite_gradient(Parameter& parameter, const void* addend, Stream stream) {
  const ParameterId id = &parameter - parameters.data();
  prepare_training({&id, 1}, false);
  Lease total = lease({&parameter.gradient, 1}, true, {stream, true}, parameter.name).front();

  const auto sum = std::make_shared<std::promise<double>>();
  parameter.sum_of_squares = sum->get_future();
  const AccumulateArgs args{total.get(), addend, parameter.elements,
                            static_cast<float>(parameter.gradient_scale),
                            parameter.has_gradient_values};
  tiers.processors().accumulate(
      stream, parameter.dtype, args,
      [sum, &store = tiers.store()](double value, std::exception_ptr error) {
        if (!error) return sum->set_value(value);
        store.fail(error);
        sum->set_exception(std::move(error));
      });
  parameter.has_gradient_values = true;
  parameter.gradient_scale = 1;
  return total;
}

void Engine::accumulate_gradient(ParameterId id, const void* addend, Stream stream) {
  const auto turn = impl_->take_turn();
  Parameter& parameter = impl_->owned(id);
  impl_->rewrite_gradient(parameter, addend, stream);

  // The caller frees each addend, but malloc keeps more of them the larger the model is.
  Tiers& tiers = impl_->tiers;
  if (tiers.processors().gpu() != nullptr || !tiers.store().streamed(parameter.gradient)) return;
  impl_->addend_bytes += parameter.bytes();
  if (impl_->addend_bytes > std::max(tiers.allocator().usage(Tier::kRam).limit_bytes / 32, kMiB)) {
    release_freed_memory();
    impl_->addend_bytes = 0;
  }
}

void Engine::clear_gradient(ParameterId id) {
  // Called from destructors, which a forked child runs too.
  if (impl_->in_forked_child()) return;
  const auto turn = impl_->take_turn();
  Parameter& parameter = impl_->owned(id);
  parameter.has_gradient_values = false;
  parameter.gradient_scale = 1;
  impl_->tiers.store().discard(parameter.gradient);
}

void Engine::scale_gradient(ParameterId id, double factor) {
  const auto turn = impl_->take_turn();
  Parameter& parameter = impl_->owned(id);
  parameter.gradient_scale *= factor;
}

double Engine::gradient_norm(ParameterId id, Stream stream) {
  const auto turn = impl_->take_turn();
  Parameter& parameter = impl_->owned(id);
  if (!parameter.has_gradient_values) return 0 * std::abs(parameter.gradient_scale);
  if (!parameter.sum_of_squares.valid()) impl_->rewrite_gradient(parameter, nullptr, stream);
  return std::sqrt(parameter.sum_of_squares.get()) * std::abs(parameter.gradient_scale);
}

Engine::GradientLease Engine::fetch_gradient(ParameterId id, Access access, Stream stream) {
  const auto turn = impl_->take_turn();
  Parameter& parameter = impl_->owned(id);
  const bool write = access != Access::kRead;
  Lease values =
      !parameter.has_gradient_values || (write && parameter.gradient_scale != 1)
          ? impl_->rewrite_gradient(parameter, nullptr, stream)
          : impl_->lease({&parameter.gradient, 1}, write, {stream, false}, parameter.name).front();
  if (write) parameter.sum_of_squares = {};
  return {std::move(values), parameter.gradient_scale};
}

}  // namespace overspill
