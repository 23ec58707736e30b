#pragma once

// What the GPU's cross-entropy kernels take. NVRTC compiles it too.

#include "kernels/element.h"

namespace overspill::element {

struct SoftmaxArgs {
  const void* logits;  // Contiguous rows.
  U64 columns;
  // Two for each row: its largest logit, and the log of the sum of exp(logit - largest).
  float* normalizers;

  // For the gradient only: scale * (softmax - one hot), rounded once.
  const long long* targets;
  const float* scales;
  void* gradient;
};

}  // namespace overspill::element
