#pragma once

// One query's attention to a few rows of a KV cache, for the instruction set being compiled for.

#include <numbers>

#include "kernels/cpu_rows.h"

namespace overspill::OVERSPILL_TARGET::attention {

using Four = Vector<float, 4>;

OVERSPILL_ELEMENT void store(float* at, auto vector) {
  __builtin_memcpy(at, &vector, sizeof(vector));
}

// The sum of each one's lanes.
OVERSPILL_ELEMENT Four sums_of(Four a, Four b, Four c, Four d) {
  const Four early = Four{a[0], a[1], b[0], b[1]} + Four{a[2], a[3], b[2], b[3]};
  const Four late = Four{c[0], c[1], d[0], d[1]} + Four{c[2], c[3], d[2], d[3]};
  return Four{early[0], early[2], late[0], late[2]} + Four{early[1], early[3], late[1], late[3]};
}

// Of values that are not positive: a power of two times the series of what is left.
OVERSPILL_ELEMENT Floats exponentials(Floats x) {
  constexpr float kLeast = -87;
  constexpr float kRounder = 12582912;  // Adding it leaves a whole number in the low bits.
  // The logarithm of 2 in two parts, of which the first has exact products.
  constexpr float kShortLog = 355.0F / 512;
  constexpr auto kRestOfLog = static_cast<float>(std::numbers::ln2 - kShortLog);
  const Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
  const Floats whole = shifted - kRounder;
  const Floats rest = x - whole * kShortLog - whole * kRestOfLog;
  Floats series = Floats{} + 1;
  for (int power = 7; power > 0; --power) {
    series = multiply_add(series, rest * (1.0F / static_cast<float>(power)), Floats{} + 1);
  }
  return x < kLeast ? Floats{} : series * as<Floats>((as<Words>(shifted) + 127) << 23);
}

template <FloatType kType>
struct Rows {
  static constexpr U64 kBytes = kType == FloatType::kFloat32 ? 4 : 2;

  static OVERSPILL_ELEMENT float one(const U8* at) {
    if constexpr (kType == FloatType::kFloat32) return load<float>(at);
    if constexpr (kType == FloatType::kBFloat16) return element::BFloat16::widen(load<U16>(at));
    return load_half(at);
  }

  // For so many heads that share one key.
  template <U32 kHeads>
  static OVERSPILL_ELEMENT void score(const U8* key, const float* queries, U64 width, float* to) {
    Array<Floats, 4> sums{};
    U64 i = 0;
    for (; i + kWidth <= width; i += kWidth) {
      const Floats keys = load_floats<kType>(key + i * kBytes);
#pragma GCC unroll 4
      for (U32 h = 0; h < kHeads; ++h) {
        sums[h] = multiply_add(keys, load<Floats>(queries + h * width + i), sums[h]);
      }
    }
    const Four scores = sums_of(halved_to<4, kWidth>(sums[0]), halved_to<4, kWidth>(sums[1]),
                                halved_to<4, kWidth>(sums[2]), halved_to<4, kWidth>(sums[3]));
    __builtin_memcpy(to, &scores, kHeads * sizeof(float));
    for (; i < width; ++i) {
      for (U32 h = 0; h < kHeads; ++h) to[h] += one(key + i * kBytes) * queries[h * width + i];
    }
  }

  // `weights` has a row for each token, and then one by which the earlier totals shrink.
  template <U32 kHeads>
  static OVERSPILL_ELEMENT void add(const AttendArgs& args, const U8* values, const float* weights,
                                    float* totals, const U8*& upcoming) {
    const U64 width = args.shape.value_width;
    const U64 lanes = args.shape.lanes();
    const U64 row_bytes = args.shape.row_elements() * kBytes;
    const float* shrink = weights + args.count * lanes;
    constexpr U64 kStep = U64{2} * kWidth;
    U64 i = 0;
    for (; i + kStep <= width; i += kStep) {
      Array<Floats, kHeads> low;
      Array<Floats, kHeads> high;
#pragma GCC unroll 4
      for (U32 h = 0; h < kHeads; ++h) {
        low[h] = load<Floats>(totals + h * width + i) * shrink[h];
        high[h] = load<Floats>(totals + h * width + i + kWidth) * shrink[h];
      }
      for (U64 token = 0; token < args.count; ++token) {
        const U8* at = values + token * row_bytes + i * kBytes;
        const Floats first = load_floats<kType>(at);
        const Floats second = load_floats<kType>(at + kWidth * kBytes);
        fetch_next(upcoming, kStep * kBytes);
#pragma GCC unroll 4
        for (U32 h = 0; h < kHeads; ++h) {
          const Floats weight = weights[token * lanes + h] - Floats{};
          low[h] = multiply_add(first, weight, low[h]);
          high[h] = multiply_add(second, weight, high[h]);
        }
      }
#pragma GCC unroll 4
      for (U32 h = 0; h < kHeads; ++h) {
        store(totals + h * width + i, low[h]);
        store(totals + h * width + i + kWidth, high[h]);
      }
    }
    for (; i < width; ++i) {
      for (U32 h = 0; h < kHeads; ++h) {
        float total = totals[h * width + i] * shrink[h];
        for (U64 token = 0; token < args.count; ++token) {
          total += weights[token * lanes + h] * one(values + token * row_bytes + i * kBytes);
        }
        totals[h * width + i] = total;
      }
    }
  }

  // As many bytes of the next rows are fetched as are read of these, so memory is never idle.
  static OVERSPILL_ELEMENT void fetch_next(const U8*& upcoming, U64 bytes) {
    fetch(upcoming, bytes);
    upcoming += bytes;
  }

  // Calls `visit` with a first head and a count, which together cover `count` from `first` on.
  static OVERSPILL_ELEMENT void in_groups(U64 first, U64 count, const auto& visit) {
    for (; count >= 4; first += 4, count -= 4) visit.template operator()<4>(first);
    if (count >= 2) visit.template operator()<2>(first);
    if (count % 2 == 1) visit.template operator()<1>(first + count - 1);
  }

  // Turns the scores into weights, and brings the running softmax up to date.
  static void weigh(const AttendArgs& args) {
    const U64 lanes = args.shape.lanes();
    if (const float cap = args.shape.softcap; cap > 0) {
      for (U64 i = 0; i < args.count * lanes; ++i) {
        args.scores[i] = cap * __builtin_tanhf(args.scores[i] / cap);
      }
    }
    for (U64 head = 0; head < args.shape.heads; head += kWidth) {
      float* scores = args.scores + head;
      const auto before = load<Floats>(args.state + head);
      Floats largest = before;
      for (U64 token = 0; token < args.count; ++token) {
        const auto own = load<Floats>(scores + token * lanes);
        largest = own > largest ? own : largest;
      }
      const Floats shrink = exponentials(before - largest);
      Floats sum = load<Floats>(args.state + lanes + head) * shrink;
      for (U64 token = 0; token < args.count; ++token) {
        const Floats weights = exponentials(load<Floats>(scores + token * lanes) - largest);
        store(scores + token * lanes, weights);
        sum += weights;
      }
      store(scores + args.count * lanes, shrink);
      store(args.state + head, largest);
      store(args.state + lanes + head, sum);
    }
  }

  static void attend(const AttendArgs args) {
    const AttentionShape& shape = args.shape;
    const U64 sharing = shape.heads / shape.key_heads;
    const U64 key_bytes = shape.width * kBytes;
    const auto* rows = static_cast<const U8*>(args.rows);
    const auto* upcoming = static_cast<const U8*>(args.upcoming);
    for (U64 token = 0; token < args.count; ++token) {
      const U8* keys = rows + token * shape.row_elements() * kBytes;
      float* scores = args.scores + token * shape.lanes();
      for (U64 key = 0; key < shape.key_heads; ++key) {
        fetch_next(upcoming, key_bytes);
        in_groups(key * sharing, sharing, [&]<U32 kHeads>(U64 head) {
          score<kHeads>(keys + key * key_bytes, args.query + head * shape.width, shape.width,
                        scores + head);
        });
      }
    }
    weigh(args);
    float* totals = args.state + 2 * shape.lanes();
    for (U64 key = 0; key < shape.key_heads; ++key) {
      const U8* values = rows + shape.key_heads * key_bytes + key * shape.value_width * kBytes;
      const U8* const from = upcoming;
      in_groups(key * sharing, sharing, [&]<U32 kHeads>(U64 head) {
        upcoming = from;
        add<kHeads>(args, values, args.scores + head, totals + head * shape.value_width, upcoming);
      });
    }
  }
};

inline void attend(DType dtype, const AttendArgs& args) {
  if (dtype == DType::kBFloat16) return Rows<FloatType::kBFloat16>::attend(args);
  if (dtype == DType::kFloat16) return Rows<FloatType::kFloat16>::attend(args);
  Rows<FloatType::kFloat32>::attend(args);
}

}  // namespace overspill::OVERSPILL_TARGET::attention
