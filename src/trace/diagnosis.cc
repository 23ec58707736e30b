#include "trace/diagnosis.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/bytes.h"

namespace overspill {
namespace {

// Stalls below this share of the time are not worth acting on.
constexpr double kNotableShare = 0.1;

std::string stall_advice(Report& report, const std::string& cause) {
  const long percent = std::lround(100 * report.stall_seconds[cause] / report.wall_seconds);
  const std::string waited = "Compute waited " + std::to_string(percent) + "% of the time for ";
  const bool has_gpu = report.features["device"] != "cpu";
  if (cause == "host_update") {
    return waited + "the optimizer's update on the host. More tokens in a step hide more of it" +
           (has_gpu ? ", and a larger gpu budget moves part of it to the GPU." : ".");
  }
  if (cause == "link") {
    return waited +
           "copies to and from the GPU. A larger batch hides them, and a larger gpu budget "
           "leaves less to copy.";
  }
  if (cause == "unpredicted_fetch") {
    return waited +
           "weights that were not fetched ahead. That is usual in the first step; later, it means "
           "that the order of layers keeps changing, and a larger budget helps.";
  }
  std::uint64_t on_disk = 0;
  for (auto& [role, tiers] : report.placement_bytes) on_disk += tiers["disk"];
  return waited + (cause == "disk_read" ? "disk reads" : "disk writes") + ". Another " +
         format_bytes(on_disk) +
         " of ram would keep everything off the disk; short of that, use a faster drive, several "
         "drives, or more tokens in a step.";
}

}  // namespace

void diagnose(Report& report) {
  double stalled = 0;
  for (const auto& [cause, seconds] : report.stall_seconds) stalled += seconds;
  if (stalled > 0 && stalled >= kNotableShare * report.wall_seconds) {
    const auto seconds = [](const auto& entry) { return entry.second; };
    report.bottleneck = std::ranges::max_element(report.stall_seconds, {}, seconds)->first;
    report.advice.push_back(stall_advice(report, report.bottleneck));
  } else {
    report.bottleneck = "compute";
    report.advice.emplace_back(
        "Compute waited less than a tenth of the time: transfers are hidden.");
  }
  if (report.features["pinned_memory"] == "refused") {
    report.advice.emplace_back(
        "The system refused to pin some memory, so copies to and from the GPU take a slower "
        "route. A smaller ram budget may fit within its limit.");
  }
  if (report.features["direct_io"] == "no") {
    report.advice.emplace_back(
        "Direct I/O is not in use, so disk traffic goes through the page cache. A local ext4 or "
        "XFS drive is faster.");
  }
  if (report.features["scratch"] == "in RAM") {
    report.advice.emplace_back(
        "A scratch folder is on tmpfs, so what spills there takes RAM beyond the budget. Set disk "
        "to a folder on a drive.");
  }
}

}  // namespace overspill
