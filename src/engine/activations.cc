#include "engine/activations.h"

#include <algorithm>

#include "base/bytes.h"
#include "engine/pool_core.h"
#include "overspill/error.h"

namespace overspill {

struct Activation {
  std::vector<ActivationPieces::Piece> pieces;
  std::size_t piece_bytes = 0;
  std::size_t bytes = 0;
};

namespace {

// New pieces get RAM if the budget has any to spare.
void add_pieces(Permit& permit, PoolCore& pool, std::size_t bytes) {
  permit.exclude_others();
  Store::Homes homes;
  for (const ExtentId id : pool.tiers().activations().grow_to(bytes)) {
    homes.emplace_back(id, Tier::kRam);
  }
  if (homes.empty()) return;
  pool.tiers().occupy(permit, homes);
  // They may have taken the room that state was promised.
  if (pool.store().home(homes.back().first) == Tier::kDisk ||
      std::ranges::any_of(pool.members(), &Member::awaits_homes)) {
    pool.rearrange_after_pass();
  }
}

void resize_pieces(Permit& permit, Tiers& tiers, std::size_t piece_bytes) {
  if (tiers.activations().piece_bytes() == piece_bytes) return;
  const std::vector<ExtentId> old = tiers.activations().shed_all(piece_bytes);
  permit.wait([&] { tiers.store().remove(old); });
}

}  // namespace

void Activations::expect(const std::vector<std::size_t>& sizes) {
  Permit permit(pool_.permits());
  permit.exclude_others();
  Tiers& tiers = pool_.tiers();
  ActivationPieces& pieces = tiers.activations();
  resize_pieces(permit, tiers, tiers.present().staging.activation_piece_bytes());
  std::size_t total = 0;
  for (const std::size_t bytes : sizes) {
    if (bytes < pieces.piece_bytes() / 2) continue;
    pieces.expect(bytes);
    total += round_up(bytes, pieces.piece_bytes());
  }
  if (!pieces.grow_to(total).empty()) pool_.rearrange_soon();
}

std::shared_ptr<Activation> Activations::offload(const void* values, std::size_t bytes,
                                                 Stream stream) {
  Permit permit(pool_.permits());
  Tiers& tiers = pool_.tiers();
  ActivationPieces& pieces = tiers.activations();
  const std::size_t best_bytes = tiers.present().staging.activation_piece_bytes();
  if (bytes < best_bytes / 2 ||
      !tiers.budgeter().offloads_activations(member_.options.activations)) {
    return nullptr;
  }
  resize_pieces(permit, tiers, best_bytes);
  // The window cannot change while a block is in it, so that waits for the next block.
  if (pieces.expect(bytes)) pool_.rearrange_soon();
  if (pool_.rearranges_soon()) return nullptr;

  if (!pieces.has_room_for(bytes)) add_pieces(permit, pool_, bytes);
  const std::size_t piece_bytes = pieces.piece_bytes();
  std::shared_ptr<Activation> activation(new Activation{pieces.take(bytes), piece_bytes, bytes},
                                         [pool = pool_.shared_from_this()](Activation* done) {
                                           if (!pool->permits().in_forked_child())
                                             pool->tiers().activations().give_back(done->pieces);
                                           delete done;
                                         });
  try {
    std::size_t at = 0;
    for (const auto& piece : activation->pieces) {
      const Lease slot =
          pool_.lease(permit, member_, {&piece.extent, 1}, true, {stream}, "activation").front();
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

void Activations::restore(const Activation& activation, void* values, Stream stream) {
  Permit permit(pool_.permits());
  Processors& processors = pool_.processors();
  std::size_t at = 0;
  for (const auto& piece : activation.pieces) {
    std::byte* to = static_cast<std::byte*>(values) + at;
    const std::size_t bytes = std::min(activation.piece_bytes, activation.bytes - at);
    try {
      const Lease slot =
          pool_.lease(permit, member_, {&piece.extent, 1}, false, {stream, true}, "activation")
              .front();
      processors.copy_on(stream, to, static_cast<const std::byte*>(slot.get()), bytes);
    } catch (const BudgetError&) {
      // Slower, but it needs no room in the window.
      permit.wait([&] {
        processors.synchronize(stream);
        pool_.store().read(piece.extent, 0, bytes,
                           Place::of(Address{to, processors.compute_tier()}));
      });
    }
    at += activation.piece_bytes;
  }
}

}  // namespace overspill
