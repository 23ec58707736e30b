#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "optim/state_layout.h"
#include "overspill/error.h"
#include "store/extent.h"

namespace overspill {

// What an engine knows of one parameter, apart from where its bytes are.
struct Parameter {
  std::string name;
  std::size_t elements = 0;
  DType dtype = DType::kFloat32;
  bool external = false;
  bool awaits_weight = false;  // It has no source, and has not been written yet.
  bool is_torn = false;        // A restore of its weight stopped part of the way.

  ExtentId weight = 0;
  ExtentId gradient = 0;
  std::vector<ExtentId> state;  // Empty until it is optimized.
  DType moments_dtype = DType::kFloat32;
  bool trainable = false;

  // The gradient is `scale` times the stored values, or zero if there are none.
  bool has_gradient_values = false;
  double gradient_scale = 1;
  std::shared_future<double> sum_of_squares;  // Of the stored values. Invalid if unknown.

  bool has_moments = false;
  bool has_master_extra = false;

  // When it was first fetched since a step; updates follow this order.
  std::uint64_t first_use = 0;

  [[nodiscard]] std::size_t bytes() const { return elements * size_of(dtype); }

  void forget_state() {
    state.clear();
    has_moments = has_master_extra = false;
  }

  void check_whole() const {
    if (!is_torn) return;
    throw Error(name +
                " is unusable, because a resume failed while it was being loaded. Resume from "
                "another checkpoint, or load the model again.");
  }
};

}  // namespace overspill
