// Activations that wait for the backward pass outside the compute tier.

#include <algorithm>

#include "engine/engine_impl.h"
#include "overspill/error.h"

namespace overspill {

struct Activation {
  std::vector<ExtentId> pieces;
  std::size_t bytes = 0;
};

std::shared_ptr<Activation> Engine::offload_activation(const void* values, std::size_t bytes,
                                                       Stream stream) {
  const auto turn = impl_->take_turn();
  Tiers& tiers = impl_->tiers;
  ActivationPieces& pool = tiers.activations();
  const std::size_t piece_bytes = pool.piece_bytes();
  if (bytes < piece_bytes / 2 || !tiers.budgeter().offloads_activations()) return nullptr;
  // The window cannot change while a block is in it, so that waits for the next block.
  impl_->window_is_short |= pool.expect(bytes);
  if (impl_->window_is_short) return nullptr;

  const std::size_t pieces_before = pool.pieces().size();
  std::shared_ptr<Activation> activation(new Activation{pool.take(bytes), bytes},
                                         [self = impl_](Activation* done) {
                                           if (!self->in_forked_child())
                                             self->tiers.activations().give_back(done->pieces);
                                           delete done;
                                         });
  impl_->pool_has_changed |= pool.pieces().size() > pieces_before &&
                             tiers.store().home(pool.pieces().back()) == Tier::kDisk;
  try {
    std::size_t at = 0;
    for (const ExtentId& piece : activation->pieces) {
      const Lease slot = impl_->lease({&piece, 1}, true, {stream, false}, "activation").front();
      tiers.processors().copy_on(stream, static_cast<std::byte*>(slot.get()),
                                 static_cast<const std::byte*>(values) + at,
                                 std::min(piece_bytes, bytes - at));
      at += piece_bytes;
    }
  } catch (const BudgetError&) {
    return nullptr;  // The weights in use fill the window.
  }
  return activation;
}

void Engine::restore_activation(const Activation& activation, void* values, Stream stream) {
  const auto turn = impl_->take_turn();
  Processors& processors = impl_->tiers.processors();
  const std::size_t piece_bytes = impl_->tiers.activations().piece_bytes();
  std::size_t at = 0;
  for (const ExtentId& piece : activation.pieces) {
    std::byte* to = static_cast<std::byte*>(values) + at;
    const std::size_t bytes = std::min(piece_bytes, activation.bytes - at);
    try {
      const Lease slot = impl_->lease({&piece, 1}, false, {stream, true}, "activation").front();
      processors.copy_on(stream, to, static_cast<const std::byte*>(slot.get()), bytes);
    } catch (const BudgetError&) {
      // Slower, but it needs no room in the window.
      processors.synchronize(stream);
      impl_->tiers.store().read(piece, 0, bytes, Place::of(Address{to, processors.compute_tier()}));
    }
    at += piece_bytes;
  }
}

}  // namespace overspill
