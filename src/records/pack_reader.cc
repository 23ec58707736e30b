#include "records/pack_reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/bytes.h"
#include "base/checksum.h"
#include "overspill/error.h"
#include "records/techniques.h"

namespace overspill {
namespace {

// Small enough that the first records are in use while later ones are still being read.
constexpr std::size_t kMostLoadBytes = 256 * kKiB;

}  // namespace

PackReader::PackReader(Processors& processors, DiskQueue& disk, StagingBuffers& staging,
                       std::shared_ptr<File> file, const std::string& name, std::size_t records,
                       const PackedNeurons& pack)
    : processors_(processors),
      disk_(disk),
      staging_(staging),
      file_(std::move(file)),
      name_(name),
      pack_(pack),
      longest_read_bytes_(sparse_goes_without("bundling") ? padded(pack.vector_bytes())
                                                          : staging.buffer_bytes()) {
  if (pack.checksums.size() != records * pack.vectors() ||
      pack.stride_bytes < pack.vectors() * pack.vector_bytes() ||
      file_->size_bytes() < padded(pack.offset_bytes + records * pack.stride_bytes)) {
    throw FormatError(file_->label() + " does not hold all of " + name + ". Pack the model again.");
  }
  if (padded(pack_.wanted_bytes()) + kPageBytes > staging.buffer_bytes()) {
    throw BudgetError("the ram budget is too small to read the neurons of " + name + ". Raise it.");
  }
}

std::shared_ptr<PackReader> PackReader::into_ram() const {
  auto copy = std::make_shared<PackReader>(*this);
  copy->fills_gpu_ = false;
  return copy;
}

std::vector<PackReader::Load> PackReader::divide(const std::vector<Target>& targets) const {
  const std::size_t most_bytes = std::min(kMostLoadBytes, staging_.buffer_bytes());
  std::vector<Load> loads;
  for (const Target& target : targets) {
    const std::uint64_t offset = pack_.offset_bytes + target.record * pack_.stride_bytes +
                                 pack_.skipped_vectors() * pack_.vector_bytes();
    const std::uint64_t begin = round_down(offset, kPageBytes);
    const std::uint64_t end = padded(offset + pack_.wanted_bytes());
    if (loads.empty() || loads.back().bytes + end - begin > most_bytes) loads.emplace_back();
    Load& load = loads.back();
    if (load.stretches.empty() ||
        load.stretches.back().offset + load.stretches.back().bytes < begin) {
      load.stretches.push_back({begin, 0});
    }
    Stretch& stretch = load.stretches.back();
    load.bytes += end - stretch.offset - std::exchange(stretch.bytes, end - stretch.offset);
    load.targets.push_back(target);
    load.positions.push_back(load.bytes - (end - offset));
  }
  return loads;
}

void PackReader::read(std::vector<Target> targets, Arrived arrived) {
  for (Load& each : divide(targets)) {
    const auto load = std::make_shared<const Load>(std::move(each));
    staging_.borrow(static_cast<std::size_t>(Priority::kDemand),
                    [this, load, arrived](std::byte* buffer) {
                      start(load, buffer, [this, load, arrived, buffer](std::exception_ptr error) {
                        staging_.give_back(buffer);
                        arrived(load->targets, std::move(error));
                      });
                    });
  }
}

void PackReader::start(const std::shared_ptr<const Load>& load, std::byte* buffer,
                       const Done& done) {
  const Done unpack = [this, load, buffer, done](std::exception_ptr error) {
    if (error) return done(std::move(error));
    processors_.workers().submit([this, load, buffer, done] {
      if (auto damage = capture_error([&] { verify(*load, buffer); })) return done(damage);
      deliver(*load, buffer, done);
    });
  };
  std::vector<DiskRequest> requests;
  std::byte* to = buffer;
  for (const Stretch& stretch : load->stretches) {
    for (std::size_t at = 0; at < stretch.bytes; at += longest_read_bytes_) {
      requests.push_back({file_.get(), false, to + at,
                          std::min(longest_read_bytes_, stretch.bytes - at), stretch.offset + at});
    }
    to += stretch.bytes;
  }
  const Done request_done = after_all(
      requests.size(),
      processors_.recorder().track(Lane::kDiskRead, name_, load->bytes, unpack, requests.size()));
  for (const DiskRequest& request : requests)
    disk_.submit(request, Priority::kDemand, request_done);
}

void PackReader::verify(const Load& load, const std::byte* buffer) const {
  for (std::size_t i = 0; i < load.targets.size(); ++i) {
    const std::size_t record = load.targets[i].record;
    const std::byte* values = buffer + load.positions[i];
    for (std::size_t vector = pack_.skipped_vectors(); vector < pack_.vectors(); ++vector) {
      if (checksum({values, pack_.vector_bytes()}) !=
          pack_.checksums[record * pack_.vectors() + vector]) {
        throw FormatError(file_->label() + " is damaged at neuron " + std::to_string(record) +
                          " of " + name_ + ". Pack the model again.");
      }
      values += pack_.vector_bytes();
    }
  }
}

void PackReader::deliver(const Load& load, const std::byte* buffer, Done done) {
  std::vector<Copy> copies;
  copies.reserve(load.targets.size());
  for (std::size_t i = 0; i < load.targets.size(); ++i) {
    copies.push_back({load.targets[i].slot, buffer + load.positions[i], pack_.wanted_bytes()});
  }
  if (fills_gpu_) {
    return processors_.copy_across(Direction::kToGpu, std::move(copies), name_, std::move(done));
  }
  for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
  done(nullptr);
}

}  // namespace overspill
