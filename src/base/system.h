#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace overspill {

struct HostMemory {
  std::size_t total_bytes = 0;
  std::size_t available_bytes = 0;
};

// The machine's memory, within the limits of every enclosing cgroup and of `ulimit -m`. `root`
// holds /proc and /sys.
HostMemory host_memory(const std::filesystem::path& root = "/");

// The most RAM that this process has held, library code included.
std::size_t peak_resident_bytes();

// The cores this process may use, within its affinity mask and its cgroup's quota.
std::size_t usable_cores();

// How many processes of this job share the machine's cores and memory. It is 1 until it is set.
std::size_t ranks_on_machine();
void set_ranks_on_machine(std::size_t count);

// The value of an environment variable, or "".
std::string environment(const char* name);

// The system's description of an errno value.
std::string describe_errno(int code);

}  // namespace overspill
