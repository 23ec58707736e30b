#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "gguf/cursor.h"

namespace overspill::gguf {

// In all of a header's arrays together. A vocabulary needs about five for each token.
inline constexpr std::uint64_t kMostItems = 4'000'000;

// A key's value. Numbers are widened, and strings are the file's bytes, which may not be UTF-8.
struct Value {
  std::variant<std::vector<std::uint64_t>, std::vector<std::int64_t>, std::vector<double>,
               std::vector<bool>, std::vector<std::string>>
      items;
  bool is_array = false;  // Otherwise there is one item.
};

using Metadata = std::map<std::string, Value>;

Metadata read_metadata(Cursor& cursor, std::uint64_t keys);

// The name of a key or a tensor. It is printable ASCII, so messages can quote it.
std::string read_name(Cursor& cursor);

}  // namespace overspill::gguf
