#pragma once

// Plain floats, for the rows that stand beside quantized ones and for whatever else is multiplied
// where it lies.

#include "base/portable.h"

namespace overspill::element {

// In DType's order.
enum class FloatType : U8 { kFloat32, kBFloat16, kFloat16 };

OVERSPILL_ELEMENT U32 bytes_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

// Formats of one family share their kernels: see this file, format.h and scaled.h.
enum class Family : U8 { kFloats, kRuns, kScaled };

template <FloatType kFloatType>
struct FloatFormat {
  static constexpr FloatType kType = kFloatType;
  static constexpr Family kFamily = Family::kFloats;
  static constexpr U32 kValues = 1;
  static constexpr U32 kBytes = kType == FloatType::kFloat32 ? 4 : 2;
  static constexpr U32 kScaleBytes = 0;
};

struct F32 : FloatFormat<FloatType::kFloat32> {
  static constexpr const char* kName = "F32";
};

struct Bf16 : FloatFormat<FloatType::kBFloat16> {
  static constexpr const char* kName = "BF16";
};

struct F16 : FloatFormat<FloatType::kFloat16> {
  static constexpr const char* kName = "F16";
};

}  // namespace overspill::element
