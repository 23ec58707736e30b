#pragma once

#include <string>
#include <string_view>

#include "base/system.h"

namespace overspill {

// Whether OVERSPILL_SPARSE_WITHOUT names this technique, so that a benchmark can show its share.
inline bool sparse_goes_without(std::string_view technique) {
  return environment("OVERSPILL_SPARSE_WITHOUT").find(technique) != std::string::npos;
}

}  // namespace overspill
