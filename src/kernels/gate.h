#pragma once

// The gate between an expert's two products, and its derivatives, each in one pass over the rows.
// It computes in fp32 and rounds once. NVRTC compiles this too.

#include "kernels/element.h"

namespace overspill::element {

// output = factor * (up + offset) * gate * sigmoid(slope * gate), once both have been clamped.
struct GateForm {
  bool alternates;  // A row has a gate and its up in turn. Otherwise the gates come first.
  float slope;
  float offset;
  float limit;  // On the gate from above, and on the up from both sides.
};

struct GateArgs {
  GateForm form;
  U64 rows;
  U32 width;           // Of an output row, in whole pieces. An input row has twice as many.
  const void* inputs;  // Like all rows here, contiguous and aligned to 16 bytes.
  const void* factors;
  void* outputs;  // Or the outputs' gradient, which is only read, if there are the next two.
  void* input_gradients;
  void* factor_gradients;
};

constexpr U32 kGatePiece = 8;   // Outputs that a thread takes at once.
constexpr U32 kGateLanes = 32;  // Threads to a row, which are a warp.

// One piece of one row.
template <typename Format>
class GatePiece {
 public:
  OVERSPILL_ELEMENT GatePiece(const GateArgs& args, U64 row, U32 piece)
      : args_(args), factor_(Format::widen(static_cast<const Stored*>(args.factors)[row])) {
    const U64 pieces = args.width / kGatePiece;
    output_ = row * pieces + piece;
    first_ = args.form.alternates ? 2 * output_ : output_ + row * pieces;
    second_ = first_ + (args.form.alternates ? 1 : pieces);
  }

  template <bool kAlternates>
  OVERSPILL_ELEMENT void apply() const {
    const Pair<kAlternates> inputs = load<kAlternates>();
    Values outputs;
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kGatePiece; ++i) {
      const Point at = point(inputs.gate(i), inputs.up(i));
      outputs[i] = Format::narrow(factor_ * at.up * at.gate * at.sigmoid);
    }
    static_cast<Values*>(args_.outputs)[output_] = outputs;
  }

  // Returns its share of the gradient of the row's factor.
  template <bool kAlternates>
  [[nodiscard]] OVERSPILL_ELEMENT float differentiate() const {
    const Pair<kAlternates> inputs = load<kAlternates>();
    const Values incoming = static_cast<const Values*>(args_.outputs)[output_];
    Pair<kAlternates> gradients;
    float of_factor = 0;
    OVERSPILL_UNROLL
    for (U32 i = 0; i < kGatePiece; ++i) {
      const Point at = point(inputs.gate(i), inputs.up(i));
      const float gradient = Format::widen(incoming[i]);
      const float of_up = gradient * at.gate * at.sigmoid;
      const float rise = at.sigmoid * (1 + args_.form.slope * at.gate * (1 - at.sigmoid));
      of_factor += of_up * at.up;
      gradients.set(i, at.clamps_gate ? 0 : factor_ * gradient * at.up * rise,
                    at.clamps_up ? 0 : factor_ * of_up);
    }
    static_cast<Values*>(args_.input_gradients)[first_] = gradients.halves[0];
    static_cast<Values*>(args_.input_gradients)[second_] = gradients.halves[1];
    return of_factor;
  }

 private:
  using Stored = typename Format::Stored;
  struct alignas(16) Values : Array<Stored, kGatePiece> {};

  template <bool kAlternates>
  struct Pair {
    static OVERSPILL_ELEMENT U32 index(U32 i, U32 is_up) {
      return kAlternates ? 2 * i + is_up : i + is_up * kGatePiece;
    }
    [[nodiscard]] OVERSPILL_ELEMENT float at(U32 place) const {
      return Format::widen(halves[place / kGatePiece][place % kGatePiece]);
    }
    [[nodiscard]] OVERSPILL_ELEMENT float gate(U32 i) const { return at(index(i, 0)); }
    [[nodiscard]] OVERSPILL_ELEMENT float up(U32 i) const { return at(index(i, 1)); }
    OVERSPILL_ELEMENT void set(U32 i, float gate, float up) {
      halves[index(i, 0) / kGatePiece][index(i, 0) % kGatePiece] = Format::narrow(gate);
      halves[index(i, 1) / kGatePiece][index(i, 1) % kGatePiece] = Format::narrow(up);
    }

    Array<Values, 2> halves;
  };

  struct Point {
    float gate;
    float up;  // With the offset.
    float sigmoid;
    bool clamps_gate;
    bool clamps_up;
  };

  template <bool kAlternates>
  [[nodiscard]] OVERSPILL_ELEMENT Pair<kAlternates> load() const {
    const auto* inputs = static_cast<const Values*>(args_.inputs);
    return {{{inputs[first_], inputs[second_]}}};
  }

  // A NaN passes each comparison, as it does PyTorch's clamp.
  [[nodiscard]] OVERSPILL_ELEMENT Point point(float gate, float up) const {
    const auto [alternates, slope, offset, limit] = args_.form;
    const float low_gate = gate > limit ? limit : gate;
    const float low_up = up > limit ? limit : up;
#ifdef __CUDACC__
    const float sigmoid = __fdividef(1, 1 + __expf(-slope * low_gate));
#else
    const float sigmoid = 1 / (1 + __builtin_expf(-slope * low_gate));
#endif
    return {low_gate, (low_up < -limit ? -limit : low_up) + offset, sigmoid, gate > limit,
            up > limit || up < -limit};
  }

  const GateArgs& args_;
  float factor_;
  U64 output_;  // These count pieces.
  U64 first_;
  U64 second_;
};

// What one thread does of a row. Returns its share of the factor's gradient.
template <typename Format>
OVERSPILL_ELEMENT float gate_lane(const GateArgs& args, U64 row, U32 lane) {
  float of_factor = 0;
  for (U32 index = lane; index < args.width / kGatePiece; index += kGateLanes) {
    const GatePiece<Format> piece(args, row, index);
    if (args.input_gradients == nullptr) {
      args.form.alternates ? piece.template apply<true>() : piece.template apply<false>();
    } else {
      of_factor += args.form.alternates ? piece.template differentiate<true>()
                                        : piece.template differentiate<false>();
    }
  }
  return of_factor;
}

}  // namespace overspill::element
