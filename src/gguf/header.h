#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gguf/cursor.h"
#include "gguf/metadata.h"

namespace overspill::gguf {

struct Tensor {
  std::string name;
  std::string encoding;
  std::vector<std::uint64_t> shape;  // Columns last, which is the reverse of the file's order.
  std::uint64_t offset_bytes = 0;    // From the start of the file.
  std::uint64_t bytes = 0;
};

struct Header {
  Metadata metadata;
  std::vector<Tensor> tensors;  // By offset.
};

// Reads one GGUF file of version 2 or 3, up to where its weights start. The tensors that it returns
// have supported encodings, and fill the rest of the file but for padding. Throws FormatError.
Header read_header(const Source& source);

}  // namespace overspill::gguf
