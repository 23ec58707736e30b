#include "placement/gpu_claim.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/bytes.h"

namespace overspill {
namespace {

// Predictions rise in these steps, so that a slowly growing input moves state only now and then.
constexpr double kGrowthStep = 1.25;
// A checkpointed layer's backward pass holds all its activations and their gradients at once.
constexpr std::size_t kBackwardGrowth = 3;

double growth(const Pass& pass, const Pass& largest) {
  return std::max(pass.elements / std::max(largest.elements, 1.0),
                  pass.pairs / std::max(largest.pairs, 1.0));
}

Pass covering(const Pass& pass, const std::optional<Pass>& other) {
  if (!other) return pass;
  return {std::max(pass.elements, other->elements), std::max(pass.pairs, other->pairs), true};
}

}  // namespace

void GpuClaim::observe(std::size_t room_bytes, std::size_t held_bytes) {
  least_room_ = most_room_ == 0 ? room_bytes : std::min(least_room_, room_bytes);
  most_room_ = std::max(most_room_, room_bytes);
  held_ = held_bytes;
  // Until a backward pass has been measured, the forward pass is all that hints at what it needs.
  if (ceiling_ && is_wary_) {
    ceiling_ = std::min(
        *ceiling_, std::max(saturating_sub(most_room_, kBackwardGrowth * need()), least_ceiling()));
  }
  // The pass is outgrowing its prediction, and may go on doing so.
  if (ceiling_ && room_bytes < held_bytes + tolerance()) {
    ceiling_ = std::min(
        *ceiling_, std::max(saturating_sub(held_bytes, need() / 2 + margin()), least_ceiling()));
  }
}

void GpuClaim::meet_model(bool with_gradients) {
  if (with_gradients) largest_.reset();
  if (ceiling_) ceiling_ = std::min(*ceiling_, most_room_ / 4 * 3);
}

bool GpuClaim::begin_pass(const Pass& pass, bool holds_all) {
  if (most_room_ == 0) return false;
  std::size_t leaves = most_room_;
  const bool retries = std::exchange(ran_out_, false);
  if (retries) {
    // The pass that failed filled the card, which says nothing of what the next ones need.
    least_room_ = most_room_;
    largest_ = measuring_ = std::nullopt;
  }
  const bool is_new = !largest_ || growth(pass, *largest_) > 1;
  if (retries) {
    leaves = pass.with_gradients ? 0 : held_ / 2;
  } else if (!largest_ && !pass.with_gradients) {
    leaves = most_room_ / 4 * 3;
  } else if (!largest_) {
    is_wary_ = !holds_all || held_ > most_room_ / 2;
    leaves = is_wary_ ? most_room_ / 4 : most_room_ / 2;
  } else if (is_new) {
    const double steps = std::ceil(std::log(growth(pass, *largest_)) / std::log(kGrowthStep));
    const double predicted = static_cast<double>(need() + margin()) * std::pow(kGrowthStep, steps);
    leaves -= static_cast<std::size_t>(std::min(predicted, static_cast<double>(leaves)));
  }
  ceiling_ = std::min(ceiling_.value_or(SIZE_MAX), std::max(leaves, least_ceiling()));

  if (!is_new || !pass.with_gradients) return false;
  const bool starts = !measuring_;
  measuring_ = covering(pass, measuring_);
  return starts;
}

void GpuClaim::conclude() {
  if (!ceiling_) return;
  if (measuring_) largest_ = covering(*measuring_, largest_);
  measuring_.reset();
  is_wary_ = false;
  ceiling_ = most_room_;
}

std::optional<std::size_t> GpuClaim::budget() const {
  if (!ceiling_) return std::nullopt;
  return std::min(*ceiling_, saturating_sub(least_room_, margin()));
}

// For what the caller allocates between two samples, and for batches of other shapes.
std::size_t GpuClaim::margin() const { return need() / 16 + std::min(256 * kMiB, most_room_ / 32); }

}  // namespace overspill
