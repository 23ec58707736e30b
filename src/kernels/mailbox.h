#pragma once

// How a GPU stream has the host compute part of a product, with no call to the driver in between.
// NVRTC compiles it too.
//
// One kernel *asks*: it posts the inputs, and waits for an order that says which part is the GPU's.
// The GPU computes that. A last kernel *collects*: it waits for the host's part, and copies it in.

#include "base/portable.h"
#include "kernels/neurons.h"

namespace overspill::element {

// A pair is one vector and the matrix that multiplies it.
inline constexpr U32 kMostSplitPairs = 256;
// For the inputs of a product, and as much again for its outputs.
inline constexpr U64 kMailboxValueBytes = U64{8} << 20;
inline constexpr U64 kMostScoredExperts = 1024;
inline constexpr U64 kMostListedNeurons = 65536;
// A GPU whose process has been stopped must not wait for ever.
inline constexpr U64 kMostWaitNanoseconds = 60'000'000'000;

// NOLINTBEGIN(modernize-avoid-c-arrays): see base/portable.h.

enum class Topic : U8 {
  kMatrix,   // All pairs have `matrix`.
  kExperts,  // Each pair has an expert of `table`.
  kRows,     // Each pair's output is a row of `matrix`, as it is stored. There are no inputs.
  kNeurons,  // Each pair is a token for the pack of `table`. The order's first count is of neurons.
};

struct Question {
  const void* matrix;  // In RAM.
  Topic topic;
  U32 table;
  U32 part;  // Which of an expert's matrices.
  U32 form;  // The host's number for it.
  U32 dtype;
  U32 pairs;
  U32 pairs_per_input;
};

struct Order {
  // How many of its first rows the GPU takes, for each pair. With one matrix, the first is for all.
  U32 rows[kMostSplitPairs];
  // Likewise, where the GPU finds the matrix. It may be null if it takes no rows.
  const void* matrices[kMostSplitPairs];
  // Null, or the next layer's router, by which the GPU is to multiply the input into `scores`.
  const void* router;
};

// In pinned RAM. Each count is written last, and the two sides write to different cache lines.
struct Mailbox {
  alignas(128) U32 asked;
  Question question;
  U32 gpu_nanoseconds;  // That its part of the product before took.
  U32 gave_up;          // Until the host clears it, the GPU neither asks nor waits.
  long long choices[kMostSplitPairs];
  alignas(128) U32 collecting;  // The GPU's part is done, and `scores` are written.
  alignas(128) U32 carried;     // See Gpu::carry.

  alignas(128) U32 ordered;
  alignas(128) Order order;
  alignas(128) U32 answered;

  alignas(128) U8 scores[kMostScoredExperts * sizeof(float)];  // In the dtype of the inputs.
  alignas(128) Neuron neurons[kMostListedNeurons];             // Those that the GPU is to take.
  alignas(128) U8 inputs[kMailboxValueBytes];
  U8 outputs[kMailboxValueBytes];
};

// On the GPU, and zero at first: what one of these kernels leaves for the next.
struct Desk {
  U32 asked;
  U32 collected;
  U32 gave_up;
  U32 gpu_nanoseconds;
  U64 ordered_at;
  Order order;
};

// NOLINTEND(modernize-avoid-c-arrays)

struct AskArgs {
  Mailbox* mailbox;  // As the GPU addresses it.
  Desk* desk;
  Question question;
  const void* inputs;
  U32 input_bytes;           // Of all of them.
  const long long* choices;  // Each pair's expert or row. Null for one matrix.
};

struct CollectArgs {
  Mailbox* mailbox;
  Desk* desk;
  void* outputs;
  U32 pairs;
  U32 output_bytes;  // Of each. Unless they are all, the GPU's rows fill a multiple of 16 bytes.
  U32 value_bytes;
  bool has_experts;

  // Where the host's part of this pair's output starts.
  [[nodiscard]] OVERSPILL_ELEMENT U32 first_host_byte(U32 pair) const {
    return desk->order.rows[has_experts ? pair : 0] * value_bytes;
  }
};

}  // namespace overspill::element
