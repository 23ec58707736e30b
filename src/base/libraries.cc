#include "base/libraries.h"

#include <link.h>

#include <span>

namespace overspill {
namespace {

template <typename Type>
const Type* at(const dl_phdr_info& library, std::uintptr_t address) {
  // Some loaders have added the library's base to the addresses in its dynamic section.
  const std::uintptr_t base = address < library.dlpi_addr ? library.dlpi_addr : 0;
  return reinterpret_cast<const Type*>(base + address);  // NOLINT(performance-no-int-to-ptr)
}

bool needs(const dl_phdr_info& library, std::string_view prefix) {
  const char* names = nullptr;
  std::vector<std::size_t> offsets;
  for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    const auto* entry = at<ElfW(Dyn)>(library, library.dlpi_addr + segment.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_STRTAB) names = at<char>(library, entry->d_un.d_ptr);
      if (entry->d_tag == DT_NEEDED) offsets.push_back(entry->d_un.d_val);
    }
  }
  for (const std::size_t offset : offsets) {
    if (names != nullptr && std::string_view(names + offset).starts_with(prefix)) return true;
  }
  return false;
}

// Stops once `visit` returns true.
template <typename Visit>
void each_library(Visit visit) {
  dl_iterate_phdr([](dl_phdr_info* library, std::size_t,
                     void* call) -> int { return (*static_cast<Visit*>(call))(*library); },
                  &visit);
}

}  // namespace

std::uint64_t library_changes() {
  std::uint64_t changes = 0;
  each_library([&](const dl_phdr_info& library) {
    changes = library.dlpi_adds + library.dlpi_subs;
    return true;
  });
  return changes;
}

std::vector<std::string> libraries_needing(std::string_view prefix) {
  std::vector<std::string> paths;
  each_library([&](const dl_phdr_info& library) {
    if (needs(library, prefix)) paths.emplace_back(library.dlpi_name);
    return false;
  });
  return paths;
}

}  // namespace overspill
