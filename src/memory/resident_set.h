#pragma once

#include <cstddef>

namespace overspill {

// Both give back memory that the caller's libraries are done with, and change no contents.

// Returns to the system what malloc has kept of freed memory.
void release_freed_memory();

// If the range is part of a mapped file, takes its pages out of the resident set.
void release_mapped_pages(void* data, std::size_t bytes);

}  // namespace overspill
