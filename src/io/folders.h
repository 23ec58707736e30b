#pragma once

// Folders whose entries must survive a power loss. All of these throw StorageError.

#include <filesystem>

namespace overspill {

[[noreturn]] void throw_unwritable(const std::filesystem::path& folder, int code);
std::filesystem::path absolute_path(const std::filesystem::path& path);
// A file's contents, or a folder's names.
void sync_path(const std::filesystem::path& path);
// Makes an absolute path and those above it, and syncs each that is new.
void make_folders(const std::filesystem::path& folder);

}  // namespace overspill
