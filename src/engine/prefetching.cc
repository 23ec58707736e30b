// Fetching ahead on the caller's word, where the forecast has to guess.

#include <algorithm>

#include "engine/engine_impl.h"
#include "overspill/error.h"

namespace overspill {

void Engine::prefetch_blocks(std::span<const std::size_t> blocks) {
  const auto turn = impl_->take_turn();
  Tiers& tiers = impl_->tiers;
  std::vector<ExtentId> wanted;
  for (const std::size_t block : blocks) {
    if (block >= tiers.blocks().size()) throw Error("there is no block " + std::to_string(block));
    for (const ParameterId id : tiers.blocks()[block]) {
      const ExtentId weight = impl_->owned(id).weight;
      if (tiers.store().streamed(weight)) wanted.push_back(weight);
    }
  }
  // A forecast that agrees looks further ahead. One that does not would hold on to the room.
  const std::vector<ExtentId> forecast = impl_->forecast.next(kForecastLength);
  const bool agrees = std::ranges::mismatch(wanted, forecast).in1 == wanted.end();
  tiers.restore_window();
  tiers.store().prefetch(agrees ? forecast : wanted);
}

}  // namespace overspill
