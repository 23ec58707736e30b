#pragma once

#include <filesystem>
#include <string>

namespace overspill {

// Describes a GPU that this process was meant to have, whether or not it can be used, as in "an
// NVIDIA card with no driver". Returns "" if there is none. `root` holds /dev and /sys.
std::string describe_card(const std::filesystem::path& root = "/");

}  // namespace overspill
