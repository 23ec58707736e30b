#include "memory/resident_set.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

#include "base/bytes.h"

namespace overspill {
namespace {

bool is_in_mapped_file(std::uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t start = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::istringstream(line) >> std::hex >> start >> dash >> end;
    if (address < end) return address >= start && line.find('/') != std::string::npos;
  }
  return false;
}

}  // namespace

void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void release_mapped_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_PAGEOUT
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  if (bytes < 256 * kKiB || !is_in_mapped_file(address)) return;
  const std::size_t skew = address % getpagesize();
  madvise(static_cast<std::byte*>(data) - skew, bytes + skew, MADV_PAGEOUT);
#endif
}

}  // namespace overspill
