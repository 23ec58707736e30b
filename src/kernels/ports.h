#pragma once

// How a captured graph, whose own addresses are fixed, reaches the tensors of each call. The host
// writes their addresses in a table, which costs far less than a launch. NVRTC compiles this too.

#include "base/portable.h"

namespace overspill::element {

constexpr U32 kMostPorts = 8;

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no standard library.
struct PortArgs {
  // The first word numbers the call. A graph's first kernel copies the host's table to `table`.
  // Its last writes that number to the word after the host's table, which the host may then reuse.
  U64* host_table;
  U64* table;
  U32 words;
  bool is_last;
  // Block `i` copies between `own[i]` and the address in word `first_word + i`.
  U32 first_word;
  U32 count;
  void* own[kMostPorts];
  U64 bytes[kMostPorts];
};
// NOLINTEND(modernize-avoid-c-arrays)

// There are `count + 1` blocks.
OVERSPILL_ELEMENT void pass_ports(const PortArgs& args, U32 block, U32 thread, U32 threads) {
  if (block == args.count) {
    if (!args.is_last) {
      for (U32 i = thread; i < args.words; i += threads) args.table[i] = args.host_table[i];
    } else if (thread == 0) {
      args.host_table[args.words] = args.table[0];
    }
    return;
  }
  const U32 word = args.first_word + block;
  const U64 other = args.is_last ? args.table[word] : args.host_table[word];
  const auto own = reinterpret_cast<U64>(args.own[block]);
  const U64 to = args.is_last ? other : own;
  const U64 from = args.is_last ? own : other;
  const U64 bytes = args.bytes[block];
  // NOLINTBEGIN(performance-no-int-to-ptr): the table holds addresses.
  if ((to | from | bytes) % sizeof(U64) == 0) {
    auto* __restrict__ target = reinterpret_cast<U64*>(to);
    const auto* __restrict__ source = reinterpret_cast<const U64*>(from);
    for (U64 i = thread; i < bytes / sizeof(U64); i += threads) target[i] = source[i];
  } else {
    for (U64 i = thread; i < bytes; i += threads) {
      reinterpret_cast<U8*>(to)[i] = reinterpret_cast<const U8*>(from)[i];
    }
  }
  // NOLINTEND(performance-no-int-to-ptr)
}

}  // namespace overspill::element
