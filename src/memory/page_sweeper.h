#pragma once

#include <cstddef>
#include <memory>

namespace overspill {

// Takes over a shared file mapping. While any such mapping lives, a thread takes touched pages out
// of the process's resident set again. Their contents stay in the page cache or the file.
std::shared_ptr<void> swept_mapping(void* data, std::size_t bytes);

}  // namespace overspill
