// Fused chains, attention and ports. Memory crosses as addresses.

#include "kernels/layer_work.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/variant.h>

#include <algorithm>
#include <array>
#include <bit>

#include "bindings.h"
#include "overspill/error.h"

namespace overspill::bindings {
namespace {

using element::Chain;
using element::FusedArgs;
using element::U32;
using element::U64;

// All but the addresses of one call.
struct Fused {
  DType dtype;
  FusedArgs args;
  std::array<std::size_t, 3> offsets;  // In bytes, from each operand's address to its first row.
};

void make_fused(Fused* self, Chain chain, DType dtype, const std::array<U32, 4>& shape,
                const std::array<std::array<U64, 3>, 4>& strides,
                const std::array<std::size_t, 3>& offsets) {
  FusedArgs args{};
  args.chain = chain;
  std::copy_n(shape.begin(), 3, args.sizes);
  args.width = shape[3];
  args.lanes = 1;
  for (std::size_t i = 0; i < strides.size(); ++i) std::ranges::copy(strides[i], args.strides[i]);
  new (self) Fused{dtype, args, offsets};
}

void set_norm(Fused& fused, float epsilon, bool rounds_before_weight, bool has_wide_weight) {
  fused.args.epsilon = epsilon;
  fused.args.rounds_before_weight = rounds_before_weight;
  fused.args.has_wide_weight = has_wide_weight;
}

void set_order(Fused& fused, U32 lanes, bool sums_neighbours) {
  if (!std::has_single_bit(lanes) || lanes > element::kMostLanes) {
    throw Error("squares cannot be summed in " + std::to_string(lanes) + " lanes");
  }
  fused.args.lanes = lanes;
  fused.args.sums_neighbours = sums_neighbours;
}

FusedArgs args_of(const Fused& fused, std::array<std::uintptr_t, 3> addresses,
                  std::uintptr_t output) {
  FusedArgs args = fused.args;
  for (std::size_t i = 0; i < addresses.size(); ++i) {
    args.operands[i] = pointer_from(addresses[i] + fused.offsets[i]);
  }
  args.output = pointer_from(output);
  return args;
}

void run_fused(Model& model, const Fused& fused, std::uintptr_t first, std::uintptr_t second,
               std::uintptr_t third, std::uintptr_t output, Stream stream) {
  model.decoder().run(fused.dtype, args_of(fused, {first, second, third}, output), stream);
}

// Each has the arguments of `run_fused`, with one dtype and one stream.
using FusedCall =
    std::tuple<Fused, std::uintptr_t, std::uintptr_t, std::uintptr_t, std::uintptr_t, Stream>;

void run_each_fused(Model& model, const std::vector<FusedCall>& calls) {
  std::vector<FusedArgs> all;
  all.reserve(calls.size());
  for (const auto& [fused, first, second, third, output, stream] : calls) {
    all.push_back(args_of(fused, {first, second, third}, output));
  }
  model.decoder().run(std::get<0>(calls.at(0)).dtype, all, std::get<5>(calls.at(0)));
}

using PastWords = std::array<U64, sizeof(element::PastTokens) / sizeof(U64)>;

void attend(Model& model, DType dtype, const std::array<std::array<U64, 3>, 3>& vectors,
            const std::variant<PastWords, std::uintptr_t>& past, const std::array<U32, 5>& sizes,
            float scale, std::uintptr_t partial, std::uintptr_t output, Stream stream) {
  const auto [sequences, heads, heads_per_key, width, stretches] = sizes;
  if (std::ranges::count(sizes, 0) > 0 || width > element::kMostHeadWidth) {
    throw Error("the engine has no attention for heads of this shape");
  }
  const auto* words = std::get_if<PastWords>(&past);
  const element::AttentionArgs args{
      std::bit_cast<element::HeadVectors>(vectors[0]),
      std::bit_cast<element::HeadVectors>(vectors[1]),
      std::bit_cast<element::HeadVectors>(vectors[2]),
      std::bit_cast<element::PastTokens>(words != nullptr ? *words : PastWords{}),
      pointer_from<element::PastTokens>(words != nullptr ? 0 : std::get<std::uintptr_t>(past)),
      sequences,
      heads,
      heads_per_key,
      width,
      stretches,
      scale,
      pointer_from<float>(partial),
      pointer_from(output)};
  model.decoder().run(dtype, args, stream);
}

void pass_ports(Model& model, std::uintptr_t host_table, std::uintptr_t table, U32 words,
                bool is_last, U32 first_word,
                const std::vector<std::pair<std::uintptr_t, U64>>& own, Stream stream) {
  if (own.size() > element::kMostPorts || first_word + own.size() > words) {
    throw Error("a graph has too many ports");
  }
  element::PortArgs args{pointer_from<U64>(host_table),
                         pointer_from<U64>(table),
                         words,
                         is_last,
                         first_word,
                         static_cast<U32>(own.size()),
                         {},
                         {}};
  for (std::size_t i = 0; i < own.size(); ++i) {
    args.own[i] = pointer_from(own[i].first);
    args.bytes[i] = own[i].second;
  }
  model.decoder().run(DType::kByte, args, stream);
}

}  // namespace

void bind_layer_work(nb::module_& module, nb::class_<Model> model) {
  nb::enum_<Chain>(module, "Chain")
      .value("NORMALIZE", Chain::kNormalize)
      .value("ROTATE", Chain::kRotate)
      .value("GATE", Chain::kGate)
      .value("ADD_SCALED", Chain::kAddScaled);
  nb::class_<Fused>(module, "Fused")
      .def("__init__", make_fused)
      .def("set_norm", set_norm)
      .def("set_factor", [](Fused& fused, float factor) { fused.args.factor = factor; })
      .def("set_order", set_order);
  model.def("run_fused", run_fused, NoGil())
      .def("run_each_fused", run_each_fused, NoGil())
      .def("attend", attend, NoGil())
      .def("pass_ports", pass_ports, NoGil());
  module.attr("MOST_HEAD_WIDTH") = element::kMostHeadWidth;
  module.attr("MOST_PORTS") = element::kMostPorts;
}

}  // namespace overspill::bindings
