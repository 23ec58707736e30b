#pragma once

// One new token's attention, which can also add the token to its cache. NVRTC compiles this too.
//
// A block of kAttendingThreads threads works in phases. `each(phase)` calls the phase for every
// thread and waits for all of them, which a CPU can do in a loop.

#include "kernels/element.h"

namespace overspill::element {

constexpr U32 kAttendingThreads = 256;
constexpr U32 kMostHeadWidth = kAttendingThreads;
constexpr U32 kKeysPerTile = 32;

// What changes from one token to the next. All are 64-bit words, and strides are in elements.
struct PastTokens {
  void* keys;
  void* values;
  U64 batch_stride;
  U64 head_stride;  // A head's rows lie end to end.
  U64 count;
  const U8* mask;  // For each past token and the new one, whether it is seen. Null for all.
  U64 mask_stride;
};

// A vector for each sequence and head.
struct HeadVectors {
  const void* data;
  U64 batch_stride;
  U64 head_stride;

  template <typename Stored>
  [[nodiscard]] OVERSPILL_ELEMENT const Stored* at(U32 sequence, U32 head) const {
    return static_cast<const Stored*>(data) + sequence * batch_stride + head * head_stride;
  }
};

struct AttentionArgs {
  HeadVectors query;
  HeadVectors key;
  HeadVectors value;
  PastTokens past;
  // If set, the kernel reads this in place of `past`, and writes the new token after the others.
  const PastTokens* growing;
  U32 sequences;
  U32 heads;
  U32 heads_per_key;
  U32 width;
  U32 stretches;  // Each head's tokens are shared among so many blocks.
  float scale;
  // For each block: its weighted values, its largest score, and the sum of its weights.
  float* partial;
  void* output;  // Contiguous.
};

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no standard library.
struct AttentionScratch {
  float query[kMostHeadWidth];
  float totals[kMostHeadWidth];
  float products[kAttendingThreads];
  float scores[kKeysPerTile];
  float weights[kKeysPerTile];
  float largest[2];  // Before a tile and after it, in turn.
  float weight_sum;
};
// NOLINTEND(modernize-avoid-c-arrays)

#ifdef __CUDACC__
OVERSPILL_ELEMENT float exponential(float value) { return expf(value); }
#else
OVERSPILL_ELEMENT float exponential(float value) { return __builtin_expf(value); }
#endif

// The score of a token that is not seen. It is finite, so that differences are never NaN.
constexpr float kUnseen = -3.402823466e38F;

// The first kernel: a block takes one stretch of one head's tokens.
template <typename Format, typename Each>
OVERSPILL_ELEMENT void attend(const AttentionArgs& args, U32 block, AttentionScratch& shared,
                              const Each& each) {
  using Stored = typename Format::Stored;
  constexpr U32 kThreadsPerKey = kAttendingThreads / kKeysPerTile;
  const PastTokens past = args.growing != nullptr ? *args.growing : args.past;
  const U32 width = args.width;
  const U32 stretch = block % args.stretches;
  const U32 head = block / args.stretches % args.heads;
  const U32 sequence = block / args.stretches / args.heads;
  const U32 key_head = head / args.heads_per_key;
  const U64 start = sequence * past.batch_stride + key_head * past.head_stride;
  Stored* keys = static_cast<Stored*>(past.keys) + start;
  Stored* values = static_cast<Stored*>(past.values) + start;
  const auto* new_key = args.key.at<Stored>(sequence, key_head);
  const auto* new_value = args.value.at<Stored>(sequence, key_head);
  // Past the end is the new token again, which then has no weight.
  const auto row = [&](const Stored* rows, const Stored* newest, U64 token) {
    return token < past.count ? rows + token * width : newest;
  };

  each([&](U32 thread) {
    if (thread == 0) {
      shared.largest[0] = kUnseen;
      shared.weight_sum = 0;
    }
    if (thread >= width) return;
    shared.query[thread] = Format::widen(args.query.at<Stored>(sequence, head)[thread]);
    shared.totals[thread] = 0;
    if (args.growing == nullptr || stretch != 0 || head % args.heads_per_key != 0) return;
    keys[past.count * width + thread] = new_key[thread];
    values[past.count * width + thread] = new_value[thread];
  });

  U32 turn = 0;
  const U64 step = U64{args.stretches} * kKeysPerTile;
  for (U64 first = U64{stretch} * kKeysPerTile; first <= past.count; first += step, turn ^= 1U) {
    each([&](U32 thread) {
      const Stored* key = row(keys, new_key, first + thread / kThreadsPerKey);
      float sum = 0;
      OVERSPILL_UNROLL
      for (U32 k = 0; k < kMostHeadWidth / kThreadsPerKey; ++k) {
        const U32 i = k * kThreadsPerKey + thread % kThreadsPerKey;
        if (i < width) sum += shared.query[i] * Format::widen(key[i]);
      }
      shared.products[thread] = sum;
    });
    each([&](U32 thread) {
      if (thread >= kKeysPerTile) return;
      float sum = 0;
      for (U32 k = 0; k < kThreadsPerKey; ++k) sum += shared.products[thread * kThreadsPerKey + k];
      const U64 token = first + thread;
      const bool is_seen =
          token <= past.count &&
          (past.mask == nullptr || past.mask[sequence * past.mask_stride + token] != 0);
      shared.scores[thread] = is_seen ? sum * args.scale : kUnseen;
    });
    each([&](U32 thread) {
      if (thread >= kKeysPerTile) return;
      float largest = shared.largest[turn];
      for (const float score : shared.scores) largest = score > largest ? score : largest;
      const float own = shared.scores[thread];
      shared.weights[thread] = own == kUnseen ? 0 : exponential(own - largest);
      if (thread == 0) shared.largest[turn ^ 1U] = largest;
    });
    each([&](U32 thread) {
      if (thread >= width) return;
      const float shrink = exponential(shared.largest[turn] - shared.largest[turn ^ 1U]);
      float total = shared.totals[thread] * shrink;
      float weight_sum = 0;
      OVERSPILL_UNROLL
      for (U32 k = 0; k < kKeysPerTile; ++k) {
        const float value = Format::widen(row(values, new_value, first + k)[thread]);
        total += shared.weights[k] == 0 ? 0 : shared.weights[k] * value;
        weight_sum += shared.weights[k];
      }
      shared.totals[thread] = total;
      if (thread == 0) shared.weight_sum = shared.weight_sum * shrink + weight_sum;
    });
  }

  each([&](U32 thread) {
    float* partial = args.partial + U64{block} * (width + 2);
    if (thread < width) partial[thread] = shared.totals[thread];
    if (thread > 0) return;
    partial[width] = shared.largest[turn];
    partial[width + 1] = shared.weight_sum;
  });
}

// The second kernel: a block joins one head's stretches. A head that sees nothing gives zeros.
template <typename Format>
OVERSPILL_ELEMENT void join_stretches(const AttentionArgs& args, U32 block, U32 thread) {
  if (thread >= args.width) return;
  const U64 size = args.width + 2;
  const float* first = args.partial + U64{block} * args.stretches * size;
  float largest = kUnseen;
  for (U32 i = 0; i < args.stretches; ++i) {
    const float own = first[i * size + args.width];
    largest = own > largest ? own : largest;
  }
  float total = 0;
  float weight_sum = 0;
  for (U32 i = 0; i < args.stretches; ++i) {
    const float shrink = exponential(first[i * size + args.width] - largest);
    total += first[i * size + thread] * shrink;
    weight_sum += first[i * size + args.width + 1] * shrink;
  }
  static_cast<typename Format::Stored*>(args.output)[U64{block} * args.width + thread] =
      Format::narrow(weight_sum == 0 ? 0 : total / weight_sum);
}

}  // namespace overspill::element
