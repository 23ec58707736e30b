// The GPU's side of mailbox.h. It is part of gpu_kernels.cu.

#include "kernels/mailbox.h"

namespace overspill::element {

__device__ U64 nanoseconds() {
  U64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Past the GPU's caches, since the host writes it.
template <typename Word>
__device__ Word fresh(const Word* at) {
  return __ldcv(at);
}

// For one thread. Returns false if the host's count did not come. A fence would take microseconds,
// so what the host wrote before it must be read with `fresh`.
__device__ bool await(const U32& count, U32 wanted, Mailbox& mailbox, Desk& desk) {
  for (const U64 start = nanoseconds(); *static_cast<const volatile U32*>(&count) != wanted;) {
    if (nanoseconds() - start < kMostWaitNanoseconds) continue;
    mailbox.gave_up = desk.gave_up = 1;
    return false;
  }
  return true;
}

template <typename Word>
__device__ void post_inputs(const AskArgs& args) {
  auto* __restrict__ to = reinterpret_cast<Word*>(args.mailbox->inputs);
  const auto* __restrict__ from = static_cast<const Word*>(args.inputs);
#pragma unroll 4
  for (U32 i = threadIdx.x; i < args.input_bytes / sizeof(Word); i += blockDim.x) to[i] = from[i];
}

template <typename Word>
__device__ void copy_outputs(const CollectArgs& args) {
  const U32 each = args.output_bytes / sizeof(Word);
  const auto* from = reinterpret_cast<const Word*>(args.mailbox->outputs);
  for (U32 i = blockIdx.x * blockDim.x + threadIdx.x; i < args.pairs * each;
       i += gridDim.x * blockDim.x) {
    if (i % each * sizeof(Word) < args.first_host_byte(i / each)) continue;
    static_cast<Word*>(args.outputs)[i] = fresh(from + i);
  }
}

__device__ bool has_wide_words(const void* values, U32 bytes) {
  return (reinterpret_cast<U64>(values) | bytes) % sizeof(uint4) == 0;
}

// One block, with a thread for each pair.
extern "C" __global__ void ask_host(AskArgs args) {
  Mailbox& mailbox = *args.mailbox;
  Desk& desk = *args.desk;
  const U32 pair = threadIdx.x;
  const bool has_choice = args.choices != nullptr && pair < args.question.pairs;
  __shared__ bool is_heard;
  if (pair == 0) {
    if (desk.gave_up != 0) desk.gave_up = fresh(&mailbox.gave_up);
    is_heard = desk.gave_up == 0;
  }
  __syncthreads();
  if (is_heard) {
    has_wide_words(args.inputs, args.input_bytes) ? post_inputs<uint4>(args)
                                                  : post_inputs<U16>(args);
    if (has_choice) mailbox.choices[pair] = args.choices[pair];
    if (pair == 0) {
      mailbox.question = args.question;
      mailbox.gpu_nanoseconds = desk.gpu_nanoseconds;
    }
  }
  __syncthreads();
  if (pair == 0 && is_heard) {
    // After the barrier, one thread's fence covers the block's writes. It also makes this GPU see
    // the experts that the host read from disk before its last answer.
    __threadfence_system();
    *static_cast<volatile U32*>(&mailbox.asked) = ++desk.asked;
    is_heard = await(mailbox.ordered, desk.asked, mailbox, desk);
    desk.ordered_at = nanoseconds();
  }
  __syncthreads();
  if (!has_choice && pair > 0) return;
  // All are on their way over the link before any is awaited.
  const U64 matrix = fresh(reinterpret_cast<const U64*>(mailbox.order.matrices) + pair);
  const U32 rows = fresh(mailbox.order.rows + pair);
  const U64 router = pair == 0 ? fresh(reinterpret_cast<const U64*>(&mailbox.order.router)) : 0;
  if (pair == 0) reinterpret_cast<U64&>(desk.order.router) = is_heard ? router : 0;
  reinterpret_cast<U64*>(desk.order.matrices)[pair] = is_heard ? matrix : 0;
  desk.order.rows[pair] = is_heard ? rows : 0;
}

extern "C" __global__ void collect_from_host(CollectArgs args) {
  Desk& desk = *args.desk;
  if (threadIdx.x == 0 && desk.gave_up == 0) {
    // Reads of one line over the link take turns, so the first block listens for the others.
    volatile U32& collected = desk.collected;
    if (blockIdx.x == 0) {
      desk.gpu_nanoseconds = nanoseconds() - desk.ordered_at;
      *static_cast<volatile U32*>(&args.mailbox->collecting) = desk.asked;
      await(args.mailbox->answered, desk.asked, *args.mailbox, desk);
      collected = desk.asked;
    }
    while (collected != desk.asked) {
    }
  }
  __syncthreads();
  has_wide_words(args.outputs, args.output_bytes) ? copy_outputs<uint4>(args)
                                                  : copy_outputs<U16>(args);
}

}  // namespace overspill::element
