#include "base/system.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <system_error>
#include <vector>

#include "base/bytes.h"

namespace overspill {
namespace {

namespace fs = std::filesystem;

std::atomic<std::size_t> rank_count{1};

// Nothing where the file is missing or says "max".
std::optional<std::size_t> first_number(const fs::path& path) {
  std::size_t value = 0;
  if (std::ifstream(path) >> value) return value;
  return std::nullopt;
}

using Figures = std::map<std::string, std::size_t>;

// Those on lines that begin with a name and a number. A missing one reads as 0.
Figures figures_in(const fs::path& path) {
  Figures figures;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string name;
    std::size_t value = 0;
    if (std::istringstream(line) >> name >> value) figures[name] = value;
  }
  return figures;
}

// The folders of this process's cgroup and its ancestors. Version 2 has no controller name.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::string marker = ":" + controller + ":";
    const std::size_t at = line.find(marker);
    if (at == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / controller);
    for (const auto& part : fs::path(line.substr(at + marker.size())).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

void apply_limit(HostMemory& memory, std::size_t limit, std::size_t in_use) {
  memory.total_bytes = std::min(memory.total_bytes, limit);
  memory.available_bytes = std::min(memory.available_bytes, saturating_sub(limit, in_use));
}

// A cgroup is charged for cached files, but the kernel takes those back before it kills, and writes
// dirty ones first. Shared memory and tmpfs are not among them.
void apply_cgroup(HostMemory& memory, std::size_t limit, const fs::path& usage,
                  const std::string& prefix) {
  auto stat = figures_in(usage.parent_path() / "memory.stat");
  const std::size_t reclaimable =
      stat[prefix + "inactive_file"] + stat[prefix + "active_file"] + stat["slab_reclaimable"];
  apply_limit(memory, limit, saturating_sub(first_number(usage).value_or(0), reclaimable));
}

}  // namespace

HostMemory host_memory(const fs::path& root) {
  auto machine = figures_in(root / "proc/meminfo");
  const std::size_t installed = machine["MemTotal:"] * kKiB;
  HostMemory memory{installed, machine["MemAvailable:"] * kKiB};
  const auto limit_in = [&](const fs::path& file) {
    return first_number(file).value_or(installed);
  };
  for (const auto& folder : cgroup_folders(root, "")) {
    const auto limit = std::min(limit_in(folder / "memory.max"), limit_in(folder / "memory.high"));
    if (limit < installed) apply_cgroup(memory, limit, folder / "memory.current", "");
  }
  for (const auto& folder : cgroup_folders(root, "memory")) {
    const std::size_t limit = limit_in(folder / "memory.limit_in_bytes");
    if (limit < installed) apply_cgroup(memory, limit, folder / "memory.usage_in_bytes", "total_");
  }
  // Linux does not enforce `ulimit -m`, but batch systems state a job's memory with it.
  if (rlimit resident{}; getrlimit(RLIMIT_RSS, &resident) == 0 && resident.rlim_cur < installed) {
    apply_limit(memory, resident.rlim_cur, figures_in(root / "proc/self/status")["VmRSS:"] * kKiB);
  }
  return memory;
}

// getrusage would give the parent's peak, if that was higher before this program was started.
std::size_t peak_resident_bytes() { return figures_in("/proc/self/status")["VmHWM:"] * kKiB; }

std::size_t usable_cores() {
  cpu_set_t mask;
  std::size_t cores = 1;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) cores = CPU_COUNT(&mask);
  for (const auto& folder : cgroup_folders("/", "")) {
    std::size_t quota = 0;
    std::size_t period = 0;
    if (std::ifstream(folder / "cpu.max") >> quota >> period && period > 0) {
      cores = std::clamp<std::size_t>(ceil_div(quota, period), 1, cores);
    }
  }
  return cores;
}

std::size_t ranks_on_machine() { return rank_count; }

void set_ranks_on_machine(std::size_t count) { rank_count = std::max<std::size_t>(count, 1); }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string describe_errno(int code) { return std::generic_category().message(code); }

}  // namespace overspill
