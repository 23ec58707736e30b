#include "gguf/header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <set>

#include "base/bytes.h"
#include "formats/encoding.h"
#include "overspill/error.h"

namespace overspill::gguf {
namespace {

constexpr std::uint64_t kMostEntries = 100'000;  // Of keys, and of tensors.
constexpr std::uint32_t kMostDimensions = 5;     // One more than ggml has, for video convolutions.
constexpr std::uint64_t kMostValues = std::uint64_t{1} << 48;  // Keeps sizes from overflowing.
constexpr std::uint64_t kDefaultAlignment = 32;

// By ggml's number for each. Q4_2, Q4_3 and the types with three numbers are retired.
constexpr auto kTypeNames = std::to_array<std::string_view>(
    {"F32",   "F16",        "Q4_0",       "Q4_1",       "Q4_2",     "Q4_3",     "Q5_0",
     "Q5_1",  "Q8_0",       "Q8_1",       "Q2_K",       "Q3_K",     "Q4_K",     "Q5_K",
     "Q6_K",  "Q8_K",       "IQ2_XXS",    "IQ2_XS",     "IQ3_XXS",  "IQ1_S",    "IQ4_NL",
     "IQ3_S", "IQ2_S",      "IQ4_XS",     "I8",         "I16",      "I32",      "I64",
     "F64",   "IQ1_M",      "BF16",       "Q4_0_4_4",   "Q4_0_4_8", "Q4_0_8_8", "TQ1_0",
     "TQ2_0", "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4",    "NVFP4",    "Q1_0"});

void check_signature(const Source& source, Cursor& cursor) {
  const auto refuse = [&](const std::string& what) { throw FormatError(source.name + what); };
  if (source.size_bytes == 0) cursor.fail("it is empty");
  const std::string start(cursor.take(8));
  if (start == "version ") refuse(" is a Git LFS pointer. Fetch the file with git lfs pull.");
  if (const auto first = start.find_first_not_of(" \t\r\n");
      first != std::string::npos && start[first] == '<') {
    refuse(" is a web page, not a GGUF file. Download the file that the page links to.");
  }
  // Little-endian "ggml", "ggmf" and "ggjt".
  if (start.starts_with("lmgg") || start.starts_with("fmgg") || start.starts_with("tjgg")) {
    refuse(" is in the GGML format, which came before GGUF. Get a newer copy of the model.");
  }
  if (!start.starts_with("GGUF")) cursor.fail("it does not start with the letters GGUF");
  std::uint32_t version = 0;
  std::memcpy(&version, start.data() + 4, sizeof version);
  if (version == 2U << 24 || version == 3U << 24) {
    refuse(" is a big-endian GGUF file. Get the little-endian one, which is the usual kind.");
  }
  if (version != 2 && version != 3) {
    refuse(" is GGUF version " + std::to_string(version) +
           ", and overspill reads versions 2 and 3. Get another copy of the model.");
  }
}

std::uint64_t read_count(Cursor& cursor, const std::string& of_what) {
  const auto count = cursor.number<std::uint64_t>();
  if (count > kMostEntries) {
    cursor.fail("it claims " + std::to_string(count) + " " + of_what + ", and the limit is " +
                std::to_string(kMostEntries));
  }
  return count;
}

std::uint64_t alignment_of(const Metadata& metadata, const Cursor& cursor) {
  const auto found = metadata.find("general.alignment");
  if (found == metadata.end()) return kDefaultAlignment;
  const auto* numbers = std::get_if<std::vector<std::uint64_t>>(&found->second.items);
  if (numbers == nullptr || found->second.is_array || !std::has_single_bit(numbers->front()) ||
      numbers->front() > kGiB) {
    cursor.fail("general.alignment is not a power of two, up to 2^30");
  }
  return numbers->front();
}

// GGUF keeps scales within its blocks, so its NVFP4 is not the one that safetensors have.
const Encoding* gguf_encoding(std::string_view name) {
  const Encoding* found = find_encoding(name);
  return found != nullptr && found->layout == nullptr ? found : nullptr;
}

const Encoding& supported_encoding(std::uint32_t type, const std::string& tensor,
                                   const Source& source) {
  const bool is_known = type < kTypeNames.size();
  if (const Encoding* found = is_known ? gguf_encoding(kTypeNames[type]) : nullptr) return *found;
  std::string supported;
  for (const std::string_view name : kTypeNames) {
    if (gguf_encoding(name) != nullptr)
      supported.append(supported.empty() ? "" : ", ").append(name);
  }
  throw FormatError(
      tensor + " in " + source.name + " is stored as " +
      (is_known ? std::string(kTypeNames[type]) : "the unknown type " + std::to_string(type)) +
      ", which overspill does not read. It reads " + supported +
      ". Use a file that holds only those, such as the model's Q8_0.");
}

// Its offset is from where the weights start.
Tensor read_tensor(const Source& source, Cursor& cursor) {
  Tensor tensor;
  tensor.name = read_name(cursor);
  cursor.enter("the entry for " + tensor.name);
  const auto dimensions = cursor.number<std::uint32_t>();
  if (dimensions > kMostDimensions) {
    cursor.fail(tensor.name + " claims " + std::to_string(dimensions) + " dimensions");
  }
  std::uint64_t values = 1;
  for (std::uint32_t i = 0; i < dimensions; ++i) {
    const auto size = cursor.number<std::uint64_t>();
    if (size == 0 || size > kMostValues / values) {
      cursor.fail(tensor.name + " claims a dimension of " + std::to_string(size));
    }
    values *= size;
    tensor.shape.insert(tensor.shape.begin(), size);
  }
  const Encoding& encoding =
      supported_encoding(cursor.number<std::uint32_t>(), tensor.name, source);
  tensor.encoding = encoding.name;
  if (const auto columns = dimensions == 0 ? 1 : tensor.shape.back();
      columns % encoding.group_values != 0) {
    cursor.fail(tensor.name + " has " + std::to_string(columns) + " columns, and " +
                tensor.encoding + " needs a multiple of " + std::to_string(encoding.group_values));
  }
  tensor.bytes = values / encoding.group_values * encoding.group_bytes;
  tensor.offset_bytes = cursor.number<std::uint64_t>();
  return tensor;
}

// Writers leave no gap but padding, so a gap means that a shape, a type or an offset is damaged.
void place_tensors(std::vector<Tensor>& tensors, std::uint64_t alignment, std::uint64_t file_bytes,
                   const Cursor& cursor) {
  const std::uint64_t start = round_up(cursor.position(), alignment);
  const std::uint64_t room = saturating_sub(file_bytes, start);
  std::ranges::sort(tensors, {}, &Tensor::offset_bytes);
  for (const Tensor& tensor : tensors) {
    if (tensor.offset_bytes % alignment != 0) {
      cursor.fail(tensor.name + " does not start at a multiple of " + std::to_string(alignment) +
                  " bytes");
    }
    if (tensor.offset_bytes > room || tensor.bytes > room - tensor.offset_bytes) {
      cursor.fail("it ends before " + tensor.name + " does");
    }
  }
  // A moved tensor also leaves a gap, and only the overlap names that tensor.
  const auto overlap = std::ranges::adjacent_find(tensors, [](const Tensor& a, const Tensor& b) {
    return a.offset_bytes + a.bytes > b.offset_bytes;
  });
  if (overlap != tensors.end()) cursor.fail(overlap->name + " overlaps " + (overlap + 1)->name);

  std::uint64_t reached = 0;
  std::string_view last = "its header";
  for (Tensor& tensor : tensors) {
    if (tensor.offset_bytes != reached) {
      cursor.fail(tensor.name + " does not start where " + std::string(last) + " ends");
    }
    reached = round_up(reached + tensor.bytes, alignment);
    last = tensor.name;
    tensor.offset_bytes += start;
  }
  if (room > reached) {
    cursor.fail("it goes on for " + std::to_string(room - reached) + " bytes after " +
                std::string(last));
  }
}

}  // namespace

Header read_header(const Source& source) {
  Cursor cursor(source);
  check_signature(source, cursor);
  const std::uint64_t tensors = read_count(cursor, "tensors");
  Header header{read_metadata(cursor, read_count(cursor, "keys")), {}};
  const std::uint64_t alignment = alignment_of(header.metadata, cursor);
  std::set<std::string> names;
  cursor.enter("its first tensor");
  for (std::uint64_t i = 0; i < tensors; ++i) {
    const std::string& name = header.tensors.emplace_back(read_tensor(source, cursor)).name;
    if (!names.insert(name).second) cursor.fail("it has the tensor " + name + " twice");
    cursor.enter("the tensor after " + name);
  }
  place_tensors(header.tensors, alignment, source.size_bytes, cursor);
  return header;
}

}  // namespace overspill::gguf
