#include "gguf/metadata.h"

#include <algorithm>

namespace overspill::gguf {
namespace {

constexpr std::uint64_t kLongestNameBytes = 1024;
// A damaged length costs that much memory before the damage shows.
constexpr std::uint64_t kLongestStringBytes = 40'000'000;  // Some files hold a tokenizer.json.
constexpr std::uint64_t kLongestTokenBytes = 1'000'000;    // Or any string of an array.

// As the format numbers them.
enum class ValueType : std::uint32_t {  // NOLINT(performance-enum-size): the file's width.
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kFloat32,
  kBool,
  kString,
  kArray,
  kUint64,
  kInt64,
  kFloat64,
};

template <typename Stored, typename Wide>
std::vector<Wide> read_numbers(Cursor& cursor, std::uint64_t count) {
  cursor.require(count, sizeof(Stored));
  std::vector<Wide> numbers;
  numbers.reserve(count);
  for (std::uint64_t i = 0; i < count; ++i) numbers.push_back(cursor.number<Stored>());
  return numbers;
}

std::vector<std::string> read_strings(Cursor& cursor, std::uint64_t count) {
  cursor.require(count, sizeof(std::uint64_t));
  const std::uint64_t longest = count == 1 ? kLongestStringBytes : kLongestTokenBytes;
  std::vector<std::string> strings;
  for (std::uint64_t i = 0; i < count; ++i) {
    const auto bytes = cursor.number<std::uint64_t>();
    if (bytes > longest) {
      cursor.fail(cursor.part() + " claims a string of " + std::to_string(bytes) +
                  " bytes, and the limit is " + std::to_string(longest));
    }
    strings.emplace_back(cursor.take(bytes));
  }
  return strings;
}

decltype(Value::items) read_items(Cursor& cursor, ValueType type, std::uint64_t count) {
  switch (type) {
    case ValueType::kUint8:
      return read_numbers<std::uint8_t, std::uint64_t>(cursor, count);
    case ValueType::kUint16:
      return read_numbers<std::uint16_t, std::uint64_t>(cursor, count);
    case ValueType::kUint32:
      return read_numbers<std::uint32_t, std::uint64_t>(cursor, count);
    case ValueType::kUint64:
      return read_numbers<std::uint64_t, std::uint64_t>(cursor, count);
    case ValueType::kInt8:
      return read_numbers<std::int8_t, std::int64_t>(cursor, count);
    case ValueType::kInt16:
      return read_numbers<std::int16_t, std::int64_t>(cursor, count);
    case ValueType::kInt32:
      return read_numbers<std::int32_t, std::int64_t>(cursor, count);
    case ValueType::kInt64:
      return read_numbers<std::int64_t, std::int64_t>(cursor, count);
    case ValueType::kFloat32:
      return read_numbers<float, double>(cursor, count);
    case ValueType::kFloat64:
      return read_numbers<double, double>(cursor, count);
    case ValueType::kBool:
      return read_numbers<std::uint8_t, bool>(cursor, count);
    case ValueType::kString:
      return read_strings(cursor, count);
    case ValueType::kArray:
      cursor.fail(cursor.part() + " is an array of arrays");
  }
  cursor.fail(cursor.part() + " has the unknown type " +
              std::to_string(static_cast<std::uint32_t>(type)));
}

}  // namespace

std::string read_name(Cursor& cursor) {
  const auto bytes = cursor.number<std::uint64_t>();
  const std::string_view name = bytes <= kLongestNameBytes ? cursor.take(bytes) : "";
  if (name.empty() || !std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; })) {
    cursor.fail(cursor.part() + " has no valid name");
  }
  return std::string(name);
}

Metadata read_metadata(Cursor& cursor, std::uint64_t keys) {
  Metadata metadata;
  std::uint64_t items_left = kMostItems;
  cursor.enter("its first key");
  for (std::uint64_t i = 0; i < keys; ++i) {
    const std::string key = read_name(cursor);
    if (metadata.contains(key)) cursor.fail("it has the key " + key + " twice");
    cursor.enter("the value of " + key);
    auto type = cursor.number<ValueType>();
    const bool is_array = type == ValueType::kArray;
    std::uint64_t count = 1;
    if (is_array) {
      type = cursor.number<ValueType>();
      count = cursor.number<std::uint64_t>();
      if (count > items_left) {
        cursor.fail(key + " claims " + std::to_string(count) + " items, and the limit is " +
                    std::to_string(kMostItems) + " for all arrays together");
      }
      items_left -= count;
    }
    metadata[key] = {read_items(cursor, type, count), is_array};
    cursor.enter("the key after " + key);
  }
  return metadata;
}

}  // namespace overspill::gguf
