#include "base/system.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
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

std::size_t number_after(const fs::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string name;
    std::size_t value = 0;
    if (std::istringstream(line) >> name >> value && name == key) return value;
  }
  return 0;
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

void apply_limit(HostMemory& memory, std::optional<std::size_t> limit, std::size_t in_use) {
  if (!limit) return;
  memory.total_bytes = std::min(memory.total_bytes, *limit);
  memory.available_bytes = std::min(memory.available_bytes, saturating_sub(*limit, in_use));
}

// Page cache is charged to a cgroup, but is given back on demand. Active pages that a program has
// mapped, such as its code, would only be read again at once.
std::size_t unreclaimable(const fs::path& usage, const std::string& prefix, const char* mapped) {
  const auto bytes = [&](const char* key) {
    return number_after(usage.parent_path() / "memory.stat", prefix + key);
  };
  return saturating_sub(
      first_number(usage).value_or(0),
      bytes("inactive_file") + saturating_sub(bytes("active_file"), bytes(mapped)));
}

}  // namespace

HostMemory host_memory(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  HostMemory memory{number_after(meminfo, "MemTotal:") * kKiB,
                    number_after(meminfo, "MemAvailable:") * kKiB};
  for (const auto& folder : cgroup_folders(root, "")) {
    const std::size_t in_use = unreclaimable(folder / "memory.current", "", "file_mapped");
    apply_limit(memory, first_number(folder / "memory.max"), in_use);
    apply_limit(memory, first_number(folder / "memory.high"), in_use);
  }
  for (const auto& folder : cgroup_folders(root, "memory")) {
    apply_limit(memory, first_number(folder / "memory.limit_in_bytes"),
                unreclaimable(folder / "memory.usage_in_bytes", "total_", "mapped_file"));
  }
  return memory;
}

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
