#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kv/pages.h"

namespace overspill {
namespace {

constexpr std::size_t kMostTransitBytes = 8 * kMiB;
// Less is copied sooner than other threads wake.
constexpr std::size_t kLeastSharedBytes = 2 * kMiB;

}  // namespace

std::size_t KvPages::sheet_bytes(std::size_t layer) const {
  return offsets_.at(layer + 1) - offsets_[layer];
}

// Like activations, these are outside the budget, which may have no byte to spare.
std::span<std::byte> KvPages::transit(std::size_t half) {
  if (transit_.empty()) {
    const std::size_t budget = machinery_.allocator.usage(Tier::kRam).limit_bytes;
    const std::size_t bytes = std::max(std::min(budget / 128, kMostTransitBytes),
                                       kTokensPerPage * std::ranges::max(row_bytes_));
    transit_.resize(2 * padded(bytes) + kPageBytes);
  }
  const std::size_t bytes = (transit_.size() - kPageBytes) / 2;
  const auto address = reinterpret_cast<std::uintptr_t>(transit_.data());
  return {transit_.data() + (padded(address) - address) + half * bytes, bytes};
}

void KvPages::in_parallel(std::size_t count, std::size_t bytes,
                          const std::function<void(std::size_t)>& body) {
  if (bytes >= kLeastSharedBytes) return processors().workers().parallel_for(count, body);
  for (std::size_t i = 0; i < count; ++i) body(i);
}

void KvPages::sweep(std::size_t layer, std::span<const KvPageId> ids, const Visit& visit) {
  const std::size_t bytes = sheet_bytes(layer);
  std::vector<const std::byte*> sheets(ids.size());
  std::array<Waiter, 2> reads;
  // Returns the end of those that will then be in memory.
  const auto start_reading = [&](std::size_t index, std::size_t half) {
    for (std::size_t filled = 0; index < ids.size(); ++index) {
      const Place from = place_of(pages_[ids[index]]) + offsets_[layer];
      sheets[index] = from.data;
      if (from.in_ram()) continue;
      if (filled + bytes > transit(half).size()) break;
      const Place to{Place::Kind::kAligned, &transit(half)[filled]};
      machinery_.mover.copy(transfer(from, to, bytes), reads[half].add());
      sheets[index] = to.data;
      filled += bytes;
    }
    return index;
  };
  std::size_t end = start_reading(0, 0);
  for (std::size_t first = 0, half = 0; first < ids.size(); half ^= 1U) {
    const std::size_t next_end = start_reading(end, half ^ 1U);
    reads[half].wait();
    visit(first, std::span(sheets).subspan(first, end - first));
    first = std::exchange(end, next_end);
  }
}

void KvPages::read(std::size_t layer, std::span<const Run> runs) {
  const std::size_t row = row_bytes(layer);
  std::vector<KvPageId> ids;
  for (const Run& run : runs) ids.push_back(run.id);
  sweep(layer, ids, [&](std::size_t first, std::span<const std::byte* const> sheets) {
    in_parallel(sheets.size(), sheets.size() * sheet_bytes(layer), [&](std::size_t i) {
      const Run& run = runs[first + i];
      std::memcpy(run.rows, sheets[i] + run.first * row, run.count * row);
    });
  });
}

void KvPages::write(std::size_t layer, std::span<const Run> runs) {
  const std::size_t row = row_bytes(layer);
  const std::size_t bytes = sheet_bytes(layer);
  std::vector<Run> to_disk;
  std::size_t rows = 0;
  for (const Run& run : runs) {
    if (pages_[run.id].frame == nullptr) to_disk.push_back(run);
    rows += run.count;
  }
  in_parallel(runs.size(), rows * row, [&](std::size_t i) {
    if (std::byte* frame = pages_[runs[i].id].frame) {
      std::memcpy(frame + offsets_[layer] + runs[i].first * row, runs[i].rows, runs[i].count * row);
    }
  });

  std::array<Waiter, 2> copies;
  for (std::size_t done = 0, half = 0; done < to_disk.size(); half ^= 1U) {
    const std::size_t count = std::min(transit(half).size() / bytes, to_disk.size() - done);
    const auto buffer = [&](std::size_t i) {
      return Place{Place::Kind::kAligned, &transit(half)[i * bytes]};
    };
    const auto home = [&](const Run& run) { return place_of(pages_[run.id]) + offsets_[layer]; };
    copies[half].wait();
    for (std::size_t i = 0; i < count; ++i) {
      const Run& run = to_disk[done + i];
      if (run.first == 0) continue;
      machinery_.mover.copy(transfer(home(run), buffer(i), bytes), copies[half].add());
    }
    copies[half].wait();
    for (std::size_t i = 0; i < count; ++i) {
      const Run& run = to_disk[done + i];
      std::memcpy(buffer(i).data + run.first * row, run.rows, run.count * row);
      machinery_.mover.copy(transfer(buffer(i), home(run), bytes), copies[half].add());
    }
    done += count;
  }
  for (Waiter& each : copies) each.wait();
}

}  // namespace overspill
