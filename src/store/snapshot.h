#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

namespace overspill {

// Fills `buffer` with `bytes` bytes from `offset`, which is a multiple of the page size.
using ReadRange = std::function<void(std::size_t offset, std::size_t bytes, std::byte* buffer)>;

// A private copy of `bytes` bytes, read `step_bytes` at a time. Unless it is small it is a mapping
// of an unnamed file in `folder`, and takes no RAM until it is touched. Throws StorageError.
std::shared_ptr<void> take_snapshot(std::size_t bytes, std::size_t step_bytes,
                                    const ReadRange& read, const std::string& folder);

}  // namespace overspill
