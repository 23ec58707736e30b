// Each encoding's kernels. Compiled once for each instruction set, as cpu_target.cc is.

#include "kernels/cpu_float_rows.h"
#include "kernels/cpu_run_rows.h"
#include "kernels/cpu_scaled_rows.h"

namespace overspill::OVERSPILL_TARGET {
namespace {

template <typename Format>
constexpr RowKernels kernels_of() noexcept {
  if constexpr (Format::kFamily == element::Family::kScaled) {
    return {decode_scaled<Format>, InputLayout::kFloats, prepare_floats, fetch_floats,
            multiply_scaled<Format>};
  } else if constexpr (Format::kFamily == element::Family::kRuns) {
    return {decode_runs<Format>, kLayoutFor<Format>, prepare_runs<kLayoutFor<Format>>, fetch_tile,
            multiply_runs<Format>};
  } else {
    return {decode_floats<Format>, InputLayout::kFloats, prepare_floats, fetch_floats,
            multiply_floats<Format>};
  }
}

}  // namespace

#define OVERSPILL_ROW_KERNELS(Format) kernels_of<element::Format>(),
// NOLINTNEXTLINE(modernize-avoid-c-arrays): see cpu_target.cc.
extern const RowKernels kRowKernels[] = {OVERSPILL_FORMATS(OVERSPILL_ROW_KERNELS)};

}  // namespace overspill::OVERSPILL_TARGET
