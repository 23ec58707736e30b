#pragma once

#include <cstddef>
#include <span>

namespace overspill {

// A model's standing among those that run one after another, as a pipeline's do.
struct Turn {
  std::size_t position = 0;  // Lower ones get memory first. Those at 0 lead.
  std::size_t passes = 0;    // In a row, apart from passes of others if neither leads.
};

// Moving homes takes as long as several passes of streaming, so a model must run this often to take
// the lead. An encoder that runs once for a prompt and once for its negative does not.
inline constexpr std::size_t kPassesToLead = 4;

// `running`, which is one of `all`, begins a pass. Returns whether the positions have changed.
inline bool take_turn(Turn& running, std::span<Turn* const> all) {
  for (Turn* other : all) {
    if (other != &running && (running.position == 0 || other->position == 0)) other->passes = 0;
  }
  if (++running.passes != kPassesToLead) return false;
  // Models that alternate, as a denoiser and its ControlNet do, lead together.
  const auto leads = [](const Turn* each) { return each->passes + 1 >= kPassesToLead; };
  bool changes = false;
  for (const Turn* each : all) changes |= leads(each) != (each->position == 0);
  if (!changes) return false;
  for (Turn* each : all) *each = {leads(each) ? 0 : each->position + 1};
  return true;
}

}  // namespace overspill
