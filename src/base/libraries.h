#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace overspill {

// It grows whenever the process loads or unloads a shared library, and is cheap to ask for.
std::uint64_t library_changes();

// The paths of the loaded libraries that were linked to one whose name starts with `prefix`.
std::vector<std::string> libraries_needing(std::string_view prefix);

}  // namespace overspill
