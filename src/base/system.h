#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace overspill {

struct HostMemory {
  std::size_t total_bytes = 0;
  std::size_t available_bytes = 0;
};

// The machine's memory, or the tightest enclosing cgroup's. `root` holds /proc and /sys.
HostMemory host_memory(const std::filesystem::path& root = "/");

// The cores this process may use, within its affinity mask and its cgroup's quota.
std::size_t usable_cores();

// The value of an environment variable, or "".
std::string environment(const char* name);

// The system's description of an errno value.
std::string describe_errno(int code);

}  // namespace overspill
