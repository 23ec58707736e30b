#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/types.h"
#include "kernels/element.h"
#include "kernels/rows.h"

namespace overspill {

using element::AccumulateArgs;
using element::AdamWArgs;

inline element::FloatType float_type(DType dtype) { return static_cast<element::FloatType>(dtype); }

// How a product reads its inputs. Each takes a float's room for a value.
enum class InputLayout : std::uint8_t { kFloats, kRuns, kPairedRuns, kShortRuns };
inline constexpr std::size_t kInputLayouts = 4;

struct RowVector {
  const void* inputs;  // Prepared.
  void* outputs;
};
inline constexpr element::U32 kMostRowVectors = 16;

// One encoding's kernels. `type` is that of the caller's inputs and outputs.
struct RowKernels {
  using U32 = element::U32;
  // Whole groups of one row, from column `first` on.
  void (*decode)(const element::BandArgs& band, U32 row, U32 first, U32 columns, float* to);
  InputLayout layout;
  // `to` starts a cache line, and has room up to a multiple of element::kValueSums.
  void (*prepare)(const float* values, U32 columns, element::FloatType type, void* to);
  // Starts to fetch the rows with which `multiply` begins.
  void (*fetch)(const element::BandArgs& band);
  // Takes from one to kMostRowVectors vectors. If `goes_on`, it also does the work of `fetch` for
  // the rows that come next.
  void (*multiply)(const element::BandArgs& band, bool goes_on, element::FloatType type,
                   const RowVector* vectors, U32 count);
};

// A row of a KV cache has one token's keys for all heads, and then its values.
struct AttentionShape {
  std::size_t heads = 0;
  std::size_t key_heads = 0;
  std::size_t width = 0;
  std::size_t value_width = 0;
  float softcap = 0;  // If positive, scores are bent to stay within it.

  // The heads, rounded up to whole vectors of any target.
  [[nodiscard]] OVERSPILL_ELEMENT std::size_t lanes() const { return (heads + 15) / 16 * 16; }
  [[nodiscard]] OVERSPILL_ELEMENT std::size_t row_elements() const {
    return key_heads * (width + value_width);
  }
  // Of a running softmax: lanes of largest scores, lanes of sums of weights, and weighted values.
  [[nodiscard]] std::size_t state_floats() const { return 2 * lanes() + heads * value_width; }
};

struct AttendArgs {
  AttentionShape shape;
  const float* query;  // Scaled already.
  const void* rows;
  std::size_t count;
  const void* upcoming;  // The rows of the next call, to be fetched meanwhile.
  float* state;
  float* scores;  // Room for `count + 1` times the lanes.
};

// One instruction set's kernels. Each runs on the calling thread, over elements [begin, end).
struct CpuKernels {
  const char* name;
  // With 8-bit moments, `begin` starts a group, and `end` does too unless it is the end of all.
  void (*adamw)(DType dtype, const AdamWArgs& args, std::size_t begin, std::size_t end);
  // Between bf16 and whole groups of an 8-bit moment. Decoding is exact, and encoding undoes it.
  void (*encode_moment)(Field field, const void* values, std::size_t elements, void* codes);
  void (*decode_moment)(Field field, const void* codes, std::size_t elements, void* values);
  // Returns the sum of the squares of the new totals, added in the same order on every target.
  double (*accumulate)(DType dtype, const AccumulateArgs& args, std::size_t begin, std::size_t end);
  // `from` may have any alignment.
  void (*convert)(DType to_dtype, void* to, DType from_dtype, const void* from,
                  std::size_t elements);
  // These three also bring as many weights from `upcoming` into the processor's cache, whose own
  // prefetcher stops at each page. That address need not be valid. A dot product is summed in the
  // same order on every target.
  float (*dot)(DType dtype, const void* weights, const float* inputs, std::size_t elements,
               const void* upcoming);
  void (*add_scaled)(DType dtype, const void* weights, float factor, float* totals,
                     std::size_t elements, const void* upcoming);
  // Its terms are `exact_term`s.
  void (*add_exactly)(DType dtype, const void* weights, float factor, double* totals,
                      std::size_t elements, const void* upcoming);
  // Adds some rows to one query's running softmax.
  void (*attend)(DType dtype, const AttendArgs& args);
  const RowKernels* rows;  // By the encoding's index.
};

// The targets that this processor can run, fastest first.
std::vector<const CpuKernels*> supported_cpu_kernels();

// The fastest target, or the one that OVERSPILL_SIMD names. Throws if that one cannot run.
const CpuKernels& select_cpu_kernels();

}  // namespace overspill
