#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/types.h"

namespace overspill::bindings {

// How to see some memory as a tensor.
struct Layout {
  DType dtype;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::optional<int> gpu;
};

// A DLPack capsule that keeps `memory` alive. Unlike nanobind's own, its deleter never takes the
// GIL, which PyTorch's threads may not be able to get when they free a tensor.
nanobind::object to_dlpack(std::shared_ptr<void> memory, const Layout& layout);

}  // namespace overspill::bindings
