#include "device/gpu_peak.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "device/library_call.h"

namespace overspill {

void GpuPeak::observe(std::size_t card_bytes) {
  const std::scoped_lock lock(mutex_);
  if (card_bytes > others_bytes_ + peak_bytes_) measure(card_bytes);
}

std::size_t GpuPeak::bytes(std::size_t card_bytes) {
  const std::scoped_lock lock(mutex_);
  measure(card_bytes);
  return peak_bytes_;
}

void GpuPeak::measure(std::size_t card_bytes) {
  const auto own = own_bytes_ ? own_bytes_() : std::nullopt;
  if (own) {
    others_bytes_ = saturating_sub(card_bytes, *own);
  } else {
    own_bytes_ = nullptr;
  }
  peak_bytes_ = std::max(peak_bytes_, own.value_or(saturating_sub(card_bytes, others_bytes_)));
}

std::optional<std::size_t> own_bytes_on_card(const std::string& pci_address) {
  struct Process {  // nvmlProcessInfo_v2_t.
    unsigned id;
    std::uint64_t bytes;  // All ones if it is not known.
    unsigned gpu_instance;
    unsigned compute_instance;
  };
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  static const bool has_started = library != nullptr && call_in(library, "nvmlInit_v2") == 0;
  void* card = nullptr;
  unsigned count = 256;
  std::vector<Process> processes(count);
  if (!has_started ||
      call_in(library, "nvmlDeviceGetHandleByPciBusId_v2", pci_address.c_str(), &card) != 0 ||
      call_in(library, "nvmlDeviceGetComputeRunningProcesses_v2", card, &count, processes.data()) !=
          0) {
    return std::nullopt;
  }
  processes.resize(count);
  const auto own = std::ranges::find(processes, static_cast<unsigned>(getpid()), &Process::id);
  if (own == processes.end() || own->bytes == UINT64_MAX) return std::nullopt;
  return own->bytes;
}

}  // namespace overspill
