#include "predict/probe.h"

#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <future>
#include <random>
#include <utility>

#include "base/bytes.h"
#include "optim/updater.h"
#include "overspill/error.h"
#include "placement/staging.h"
#include "store/mover.h"

namespace overspill {
namespace {

constexpr std::size_t kProbeTaskElements = 256 * kKiB;
// A bf16 weight, its gradient, the rest of its master, and two moments.
constexpr std::size_t kProbeElementBytes = 14;
constexpr std::size_t kRoundBytes = 256 * kMiB;  // The most that is moved between two timings.

// Ordinary numbers as fp32 and as bf16, which a drive cannot compress much.
void fill_with_noise(Workers& workers, const Allocation& allocation) {
  workers.parallel_for(ceil_div(allocation.bytes(), kMiB), [&](std::size_t i) {
    auto* words = reinterpret_cast<std::uint32_t*>(allocation.data());
    const std::size_t end = std::min(allocation.bytes(), (i + 1) * kMiB) / 4;
    for (std::size_t at = i * kMiB / 4; at < end; ++at) {
      words[at] = (element::noise_at(static_cast<element::U32>(at)) & 0x03ff03ffU) | 0x3c003c00U;
    }
  });
}

}  // namespace

Probe::Probe(Hardware hardware, const Effort& effort)
    : effort_(effort),
      caching_(hardware.caching),
      disk_(std::move(hardware.io)),
      processors_(std::move(hardware.gpu), *hardware.kernels, hardware.threads),
      allocator_(processors_) {
  for (const Tier tier : {Tier::kGpu, Tier::kRam}) allocator_.set_limit(tier, SIZE_MAX);
  effort_.memory_bytes = round_up(std::max(effort.memory_bytes, kMiB), kMiB);
  state_ = allocator_.allocate(Tier::kRam, effort_.memory_bytes, false, "the probe");
  fill_with_noise(processors_.workers(), state_);
  features_ = {{"simd", processors_.kernels().name}, {"io", disk_.backend_name()}};
}

// `work` returns how much it did. Its first call only warms things up.
template <typename Work>
double Probe::rate_of(const Work& work) const {
  work();
  const double start = now_seconds();
  double amount = work();
  while (now_seconds() - start < effort_.seconds) amount += work();
  return amount / (now_seconds() - start);
}

double Probe::update_once(element::MomentsType moments) {
  const std::size_t elements = round_down(state_.bytes() / kProbeElementBytes, kPageBytes);
  AdamWArgs args = adamw_coefficients({.lr = 1e-6, .step = 2}, 1, true);
  args.elements = elements;
  args.moments = moments;
  // Noise is no ordinary number when it is read as codes. Ignoring them takes as long.
  if (moments == element::MomentsType::kByte) args.keep_moments = 0;
  args.exp_avg = state_.data();
  args.exp_avg_sq = state_.data() + 4 * elements;
  args.extra = state_.data() + 8 * elements;
  args.weight = state_.data() + 10 * elements;
  args.gradient = state_.data() + 12 * elements;
  Waiter tasks;
  for (std::size_t at = 0; at < elements; at += kProbeTaskElements) {
    const auto task = [&, at, done = tasks.add()] {
      processors_.kernels().adamw(DType::kBFloat16, args, at,
                                  std::min(at + kProbeTaskElements, elements));
      done(nullptr);
    };
    processors_.workers().submit(task, 1);  // Behind transfers, as in the updater.
  }
  tasks.wait();
  return static_cast<double>(elements);
}

// What a byte of traffic takes from the host's cores and memory: the time that the update loses.
template <typename Traffic>
double Probe::host_seconds_per_byte(const Traffic& traffic) {
  const double alone = rate_of([&] { return update_once(); });
  std::atomic<bool> stop = false;
  std::future<double> bytes_per_second = std::async(std::launch::async, [&] {
    const double start = now_seconds();
    double bytes = traffic();
    while (!stop) bytes += traffic();
    return bytes / (now_seconds() - start);
  });
  double beside = alone;
  const auto error = capture_error([&] { beside = rate_of([&] { return update_once(); }); });
  stop = true;
  if (error) std::rethrow_exception(error);
  return std::max(0.0, 1 - beside / alone) / bytes_per_second.get();
}

Figures Probe::ram() {
  const std::size_t half = state_.bytes() / 2;
  const std::size_t piece = kMiB / 2;
  const double adamw = rate_of([&] { return update_once(); });
  const double copy = rate_of([&] {
    processors_.workers().parallel_for(half / piece, [&](std::size_t i) {
      std::memcpy(state_.data() + i * piece, state_.data() + half + i * piece, piece);
    });
    return static_cast<double>(half);
  });
  // The halves are equal by now, so comparing them reads every byte of both.
  std::atomic<std::size_t> compared = 0;
  const double read = rate_of([&] {
    processors_.workers().parallel_for(half / piece, [&](std::size_t i) {
      const std::byte* first = state_.data() + i * piece;
      if (std::memcmp(first, first + half, piece) == 0) compared += 2 * piece;
    });
    return static_cast<double>(compared.exchange(0));
  });
  fill_with_noise(processors_.workers(), state_);
  const double adamw_int8 = rate_of([&] { return update_once(element::MomentsType::kByte); });
  fill_with_noise(processors_.workers(), state_);
  return {{"adamw_parameters_per_second", adamw},
          {"adamw_int8_parameters_per_second", adamw_int8},
          {"copy_bytes_per_second", copy},
          {"read_bytes_per_second", read}};
}

Figures Probe::gpu() {
  Gpu* gpu = processors_.gpu();
  if (gpu == nullptr) throw Error("there is no GPU to measure");
  const std::size_t bytes = std::min(effort_.memory_bytes / 2, kRoundBytes);
  const Allocation host = allocator_.allocate(Tier::kRam, 2 * bytes, true, "the probe");
  const Allocation card = allocator_.allocate(Tier::kGpu, 2 * bytes, false, "the probe");
  features_["pinned_memory"] = host.pinned() ? "yes" : "refused";
  const auto copying = [&](bool in, bool out) {
    return [&, in, out] {
      Waiter copies;
      if (in) gpu->copy(Direction::kToGpu, card.data(), host.data(), bytes, copies.add());
      if (out) {
        gpu->copy(Direction::kFromGpu, host.data() + bytes, card.data() + bytes, bytes,
                  copies.add());
      }
      copies.wait();
      return static_cast<double>(in && out ? 2 * bytes : bytes);
    };
  };
  const auto within = [&] {
    constexpr std::size_t kCopies = 16;  // So that the wait at the end counts for little.
    for (std::size_t i = 0; i < kCopies; ++i) {
      processors_.copy_on(0, card.data(), card.data() + bytes, bytes);
    }
    processors_.synchronize(0);
    return static_cast<double>(kCopies * bytes);
  };
  return {{"to_device_bytes_per_second", rate_of(copying(true, false))},
          {"from_device_bytes_per_second", rate_of(copying(false, true))},
          {"both_ways_bytes_per_second", rate_of(copying(true, true))},
          {"copy_bytes_per_second", rate_of(within)},
          {"host_seconds_per_byte", host_seconds_per_byte(copying(true, true))}};
}

Figures Probe::disk(const std::vector<std::string>& folders) {
  Scratch scratch(folders, caching_);
  const std::size_t most = std::min<std::size_t>(effort_.disk_bytes, scratch.capacity_bytes() / 4);
  const std::size_t round =
      std::max(kMiB, round_down(std::min({effort_.memory_bytes / 2, kRoundBytes, most}), kMiB));
  const Allocation buffer = allocator_.allocate(Tier::kRam, round, false, "the probe");
  fill_with_noise(processors_.workers(), buffer);
  StagingBuffers no_staging(allocator_, 4 * kPageBytes, 1);
  Mover mover(processors_, disk_, scratch, no_staging);

  const auto transfer = [&](bool write, std::uint64_t offset) {
    const Place memory = Place::of(buffer);
    const Place drive{Place::Kind::kScratch, nullptr, offset};
    Waiter copy;
    mover.copy(
        {write ? memory : drive, write ? drive : memory, round, Priority::kDemand, "a probe"},
        copy.add());
    copy.wait();
    return static_cast<double>(round);
  };
  // Training rewrites its scratch, and first writes are slower, so these are not timed.
  std::size_t rounds = 0;
  const double start = now_seconds();
  do {
    transfer(true, scratch.allocate(round));
  } while ((++rounds + 1) * round <= most && now_seconds() - start < 2 * effort_.seconds);
  features_["direct_io"] = scratch.any_buffered() ? "no" : "yes";
  features_["scratch"] = scratch.any_in_memory() ? "in RAM" : "on disk";

  std::size_t turn = 0;
  const auto next = [&](bool write) { return transfer(write, turn++ % rounds * round); };
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): any order will do.
  const auto scattered = [&](std::size_t size) {
    const std::size_t count = std::min(4 * kQueueDepth, round / size);
    Waiter reads;
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t offset = random() % (rounds * round / size) * size;
      for (const auto& request : scratch.requests(false, buffer.data() + i * size, size, offset)) {
        disk_.submit(request, Priority::kDemand, reads.add());
      }
    }
    reads.wait();
    return static_cast<double>(count * size);
  };
  Figures figures{
      {"write_bytes_per_second", rate_of([&] { return next(true); })},
      {"read_bytes_per_second", rate_of([&] { return next(false); })},
      {"host_seconds_per_byte", host_seconds_per_byte([&] { return next(false) + next(true); })}};
  for (const std::size_t size : {4 * kKiB, 16 * kKiB, 64 * kKiB, 256 * kKiB}) {
    random_reads_[size] = rate_of([&] { return scattered(size); });
  }
  return figures;
}

double Probe::file(const std::string& path) {
  const auto opened = File::open(path, caching_);
  const std::size_t size = opened->size_bytes();
  const std::size_t round = std::min({effort_.memory_bytes / 2, kRoundBytes, size});
  if (round == 0) throw StorageError(path + " is empty");
  const Allocation target =
      allocator_.allocate(processors_.compute_tier(), round, false, "the probe");
  const std::size_t buffer_bytes = Staging::within(16 * round, round).transfer_buffer_bytes();
  StagingBuffers staging(allocator_, buffer_bytes, Staging::kTransferBuffers);
  Scratch unused({}, caching_);
  Mover mover(processors_, disk_, unused, staging);
  const Source source{{{opened, 0, size, DType::kByte}}, DType::kByte};
  std::size_t turn = 0;
  return rate_of([&] {
    const Place from{Place::Kind::kSource, nullptr, turn++ % (size / round) * round, &source};
    Waiter copy;
    mover.copy({from, Place::of(target), round, Priority::kDemand, "a probe"}, copy.add());
    copy.wait();
    return static_cast<double>(round);
  });
}

std::uint64_t free_scratch_bytes(const std::vector<std::string>& folders) {
  // Stripes are equal, so the fullest drive sets the limit. Folders may share one.
  std::map<dev_t, std::pair<std::uint64_t, std::size_t>> drives;  // Free bytes, and folders.
  for (const auto& folder : folders.empty() ? std::vector{default_scratch_folder()} : folders) {
    std::error_code error;
    std::filesystem::path path = std::filesystem::absolute(folder, error);
    struct stat status {};
    while (stat(path.c_str(), &status) != 0 && path.has_relative_path()) path = path.parent_path();
    const std::uint64_t free = std::filesystem::space(path, error).available;
    auto& drive = drives[status.st_dev];
    drive = {error ? 0 : free, drive.second + 1};
  }
  std::uint64_t stripe = UINT64_MAX;
  for (const auto& [id, drive] : drives) stripe = std::min(stripe, drive.first / drive.second);
  return stripe * std::max<std::size_t>(folders.size(), 1);
}

}  // namespace overspill
