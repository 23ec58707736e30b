#include "engine/checkpoints.h"

#include <algorithm>
#include <functional>

#include "base/bytes.h"
#include "checkpoint/sections.h"
#include "engine/pool_core.h"
#include "overspill/error.h"
#include "store/snapshot.h"

namespace overspill {
namespace {

void add_segments(Scattered& to, Member& member, ParameterId id, Field field, bool for_reading) {
  if (field == Field::kWeight) {
    const Parameter& parameter = member.owned(id);
    if (for_reading) parameter.check_whole();
    to.segments.push_back({parameter.bytes(), parameter.weight});
    return;
  }
  const Parameter& parameter = member.parameter(id);
  const Parameter::State& state = parameter.state;
  if (for_reading ? !state.has_moments : state.chunks.empty()) {
    throw Error(parameter.name + " has no optimizer state yet");
  }
  const StateLayout layout = parameter.layout();
  if (for_reading && field == Field::kMasterExtra && !state.has_master_extra) {
    to.segments.push_back({parameter.elements * layout.extra_element_bytes()});
    return;
  }
  for (std::size_t i = 0; i < layout.chunks(); ++i) {
    const auto [offset, bytes] = layout.slice_of(field, i);
    to.segments.push_back({bytes, state.chunks[i], offset});
  }
}

std::vector<Scattered> locate(PoolCore& pool, Member& member, std::span<const Values> values,
                              bool for_reading) {
  std::vector<Scattered> found;
  for (const Values& each : values) {
    Scattered& scattered = found.emplace_back(Scattered{each.name, {}});
    if (each.bytes_before > 0) scattered.segments.push_back({each.bytes_before});
    if (each.ids.empty()) {
      pool.check_address(each.address, each.name);
      scattered.segments.push_back({.bytes = each.bytes, .memory = Place::of(each.address)});
    }
    for (const ParameterId id : each.ids)
      add_segments(scattered, member, id, each.field, for_reading);
    if (each.bytes_after > 0) scattered.segments.push_back({each.bytes_after});
  }
  return found;
}

std::vector<ExtentId> extents_of(std::span<const Scattered> values) {
  std::vector<ExtentId> extents;
  for (const Scattered& each : values) {
    for (const Segment& segment : each.segments) {
      if (segment.extent) extents.push_back(*segment.extent);
    }
  }
  return extents;
}

std::uint64_t padded_bytes_of(std::span<const Scattered> values) {
  std::uint64_t total = 0;
  for (const Scattered& each : values) total += padded(each.bytes());
  return total;
}

// Runs `some` until `count` sections are done. It is given how many are, and returns how many more
// it has done. A thread that wants to arrange the pool gets its turn between two calls.
void stream_sections(PoolCore& pool, std::size_t count,
                     const std::function<std::size_t(SectionStream&, std::size_t)>& some) {
  Tiers& tiers = pool.tiers();
  for (std::size_t done = 0; done < count;) {
    const Booking buffers(tiers.checkpoint_buffers(), Booking::kAlone);
    done += Permit(pool.permits(), Permit::kForCheckpoints).wait([&] {
      SectionStream data(tiers.store(), tiers.mover(), tiers.disk(), tiers.transfer_buffers(),
                         [&] { return pool.permits().is_anyone_excluding(); });
      return some(data, done);
    });
  }
}

void read_sections(PoolCore& pool, std::span<const Scattered> values,
                   std::span<const Section> sections, const CheckpointReader& from) {
  stream_sections(pool, values.size(), [&](SectionStream& data, std::size_t done) {
    return data.read(values.subspan(done), sections.subspan(done), from);
  });
}

void check_fit(Member& member, std::span<const Values> values, std::span<const Scattered> scattered,
               std::span<const Section> sections, const CheckpointReader& from) {
  if (sections.size() != values.size()) throw Error("each of the values needs one section");
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (const ParameterId id : values[i].ids) member.parameters[id].check_changeable();
    from.check_bounds(sections[i], values[i].name);
    if (sections[i].bytes != scattered[i].bytes()) {
      from.throw_damaged(values[i].name + " has the wrong size");
    }
  }
}

}  // namespace

std::vector<Section> Checkpoints::save(std::span<const Values> values, CheckpointWriter* to,
                                       Stream stream) {
  Permit(pool_.permits()).interrupt_request();
  const Booking unchanging(member_.values, Booking::kSave);
  std::vector<Scattered> scattered;
  std::uint64_t offset = 0;
  {
    Permit permit(pool_.permits(), Permit::kForCheckpoints);
    scattered = locate(pool_, member_, values, true);
    // Gradients too, or a save could succeed while a write of the step before it was failing.
    const std::vector<ExtentId> extents = member_.extents();
    permit.wait([&] {
      pool_.processors().synchronize(stream);
      pool_.store().await_changes(extents);
      if (to != nullptr) offset = to->extend(padded_bytes_of(scattered));
    });
  }
  std::vector<Section> sections;
  stream_sections(pool_, scattered.size(), [&](SectionStream& data, std::size_t done) {
    const auto written = data.write(std::span(scattered).subspan(done),
                                    to != nullptr ? &to->file() : nullptr, offset);
    sections.insert(sections.end(), written.begin(), written.end());
    offset = sections.back().offset + padded(sections.back().bytes);
    return written.size();
  });
  return sections;
}

// What may need the pool to itself comes before the booking, which a thread with a request may be
// waiting for.
void Checkpoints::prepare_to_restore(std::span<const Values> values) {
  Permit permit(pool_.permits());
  permit.interrupt_request();
  if (permit.has_request())
    throw Error("weights cannot be restored while their records are being read");
  if (std::ranges::any_of(values,
                          [](const Values& each) { return each.field != Field::kWeight; })) {
    pool_.use_state(permit, member_);
  }
}

void Checkpoints::restore(std::span<const Values> values, std::span<const Section> sections,
                          const CheckpointReader& from, Stream stream) {
  const auto each_parameter = [&](const auto& visit) {
    for (const Values& each : values) {
      for (const ParameterId id : each.ids) visit(member_.parameters[id], each.field);
    }
  };
  prepare_to_restore(values);
  const Booking alone(member_.values, Booking::kAlone);
  std::vector<Scattered> scattered;
  std::shared_ptr<void> withheld;
  {
    Permit permit(pool_.permits(), Permit::kForCheckpoints);
    scattered = locate(pool_, member_, values, false);
    check_fit(member_, values, scattered, sections, from);
    pool_.tiers().records().await_transfers(permit, member_);
    // A failure that is already known is thrown here, before the weights are marked as torn.
    permit.wait([&] {
      pool_.processors().synchronize(stream);
      withheld = pool_.store().withhold(extents_of(scattered));
    });
    pool_.tiers().records().outdate(member_);
    each_parameter([](Parameter& parameter, Field field) {
      parameter.is_torn |= field == Field::kWeight;
      parameter.state.has_moments &= field == Field::kWeight;
      parameter.state.has_master_extra = false;
    });
  }
  read_sections(pool_, scattered, sections, from);
  const Permit permit(pool_.permits(), Permit::kGlance);
  each_parameter([](Parameter& parameter, Field field) {
    parameter.is_torn &= field != Field::kWeight;
    parameter.state.has_moments |= field == Field::kExpAvg;
    parameter.state.has_master_extra |= field == Field::kMasterExtra;
  });
}

void Checkpoints::verify(std::span<const std::string> names, std::span<const Section> sections,
                         const CheckpointReader& from) {
  if (sections.size() != names.size()) throw Error("each section needs a name");
  std::vector<Scattered> nowhere;
  for (std::size_t i = 0; i < names.size(); ++i) {
    from.check_bounds(sections[i], names[i]);
    nowhere.push_back({names[i], {{sections[i].bytes}}});
  }
  Permit(pool_.permits()).interrupt_request();
  read_sections(pool_, nowhere, sections, from);
}

std::shared_ptr<void> Checkpoints::snapshot(std::span<const ParameterId> ids, Field field,
                                            const std::string& folder) {
  Permit permit(pool_.permits(), member_.values, Booking::kUse);
  Scattered values;
  for (const ParameterId id : ids) {
    member_.parameter(id).check_whole();
    add_segments(values, member_, id, field, true);
  }
  if (!ids.empty() && member_.parameter(ids.front()).layout().is_encoded(field)) {
    return decoded_snapshot(permit, ids, field, folder);
  }
  const std::size_t most_bytes = pool_.tiers().present().staging.transfer_buffer_bytes();
  return permit.wait([&] {
    SnapshotWriter writer(values.bytes(), folder.empty() ? pool_.tiers().named_folder() : folder);
    for (const Segment& segment : values.segments) {
      for (std::size_t at = 0; at < segment.bytes; at += most_bytes) {
        std::vector<std::byte> piece(std::min(most_bytes, segment.bytes - at));
        if (segment.extent) {
          pool_.store().read(*segment.extent, segment.offset + at, piece.size(),
                             Place::of(Address{piece.data()}));
        }
        writer.append(piece.data(), piece.size());
      }
    }
    return writer.finish();
  });
}

std::shared_ptr<void> Checkpoints::decoded_snapshot(Permit& permit,
                                                    std::span<const ParameterId> ids, Field field,
                                                    const std::string& folder) {
  constexpr std::size_t kValueBytes = size_of(DType::kBFloat16);
  std::vector<std::pair<StateLayout, std::vector<ExtentId>>> states;
  std::size_t elements = 0;
  for (const ParameterId id : ids) {
    const Parameter& parameter = member_.parameter(id);
    states.emplace_back(parameter.layout(), parameter.state.chunks);
    elements += parameter.elements;
  }
  return permit.wait([&] {
    SnapshotWriter writer(elements * kValueBytes,
                          folder.empty() ? pool_.tiers().named_folder() : folder);
    for (const auto& [layout, chunks] : states) {
      for (std::size_t i = 0; i < chunks.size(); ++i) {
        const auto [offset, bytes] = layout.slice_of(field, i);
        std::vector<std::byte> codes(bytes);
        std::vector<std::byte> values(layout.elements_in(i) * kValueBytes);
        pool_.store().read(chunks[i], offset, bytes, Place::of(Address{codes.data()}));
        pool_.processors().kernels().decode_moment(field, codes.data(), layout.elements_in(i),
                                                   values.data());
        writer.append(values.data(), values.size());
      }
    }
    return writer.finish();
  });
}

}  // namespace overspill
