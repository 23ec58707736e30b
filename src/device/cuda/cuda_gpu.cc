#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <mutex>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/bytes.h"
#include "base/system.h"
#include "device/cuda/kernel_module.h"
#include "device/cuda/small_copies.h"
#include "device/gpu.h"
#include "device/gpu_peak.h"
#include "kernels/gpu_rows.h"
#include "overspill/error.h"

namespace overspill {

namespace {

constexpr std::size_t kMostBlocks = 1024;
// They wait for one another, so they must all run at once.
constexpr std::size_t kMostCollectingBlocks = 32;
constexpr std::size_t kSumsPerAllocation = 64;

// Depends on the size alone, so that sums are added in the same order on every card.
std::size_t blocks_for(std::size_t elements) {
  return std::clamp<std::size_t>(ceil_div(elements, 8 * KernelModule::kThreadsPerBlock), 1,
                                 kMostBlocks);
}

bool pinning_is_wanted() {
  const std::string wanted = environment("OVERSPILL_PINNING");
  if (wanted.empty() || wanted == "on" || wanted == "off") return wanted != "off";
  throw Error("OVERSPILL_PINNING is '" + wanted + "'. Use on or off.");
}

// One for each card, since the peak is the process's and outlives any pool.
GpuPeak& peak_on(const std::string& pci_address) {
  static auto& [mutex, peaks] = *new std::pair<std::mutex, std::map<std::string, GpuPeak>>();
  const std::scoped_lock lock(mutex);
  const auto own_bytes = [pci_address] { return own_bytes_on_card(pci_address); };
  return peaks.try_emplace(pci_address, own_bytes).first->second;
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int ordinal) : context_(ordinal) {}

  [[nodiscard]] std::string name() const override { return context_.device_name(); }

  [[nodiscard]] bool shares_ram() const override { return is_integrated_; }

  [[nodiscard]] GpuMemory memory() const override {
    const CudaContext::Scope scope(context_);
    GpuMemory memory;
    cuda_.check(cuda_.cuMemGetInfo(&memory.free_bytes, &memory.total_bytes), "measure GPU memory");
    peak_.observe(memory.total_bytes - memory.free_bytes);
    return memory;
  }

  [[nodiscard]] std::size_t process_peak_bytes() const override {
    // A card that has failed cannot say what it has free, and then the earlier peak stands.
    GpuMemory now;
    capture_error([&] { now = memory(); });
    return peak_.bytes(now.total_bytes - now.free_bytes);
  }

  std::byte* allocate(std::size_t bytes) override {
    const CudaContext::Scope scope(context_);
    CUdeviceptr address = 0;
    const CUresult result = cuda_.cuMemAlloc(&address, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    cuda_.check(result, "allocate GPU memory");
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  void free(std::byte* data) noexcept override {
    capture_error([this] { std::ignore = memory(); });  // The peak may end here.
    const CudaContext::Scope scope(context_);
    cuda_.cuMemFree(address_of(data));
  }

  bool pin(std::byte* data, std::size_t bytes) override {
    const CudaContext::Scope scope(context_);
    const bool is_pinned =
        may_pin_ &&
        cuda_.cuMemHostRegister(data, bytes, CU_MEMHOSTREGISTER_DEVICEMAP) == CUDA_SUCCESS;
    if (is_pinned) pinned_.note(context_, data, bytes);
    return is_pinned;
  }

  void unpin(std::byte* data) noexcept override {
    const CudaContext::Scope scope(context_);
    pinned_.forget(data);
    cuda_.cuMemHostUnregister(data);
  }

  [[nodiscard]] const std::byte* reach(const std::byte* data, std::size_t bytes) const override {
    return pinned_.on_gpu(data, bytes);
  }

  void copy(Direction direction, std::byte* to, const std::byte* from, std::size_t bytes,
            Done done) override {
    copy_each(direction, {{to, from, bytes}}, std::move(done));
  }

  void copy_each(Direction direction, std::vector<Copy> copies, Done done) override {
    Queue& queue = direction == Direction::kToGpu ? to_gpu_ : from_gpu_;
    const auto enqueue = [&] {
      if (!small_copies_.try_queue(direction, copies, queue.stream))
        queue_copies(copies, queue.stream);
    };
    context_.run(queue.stream, enqueue, queue.watcher, std::move(done));
  }

  void copy_on(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) override {
    const CudaContext::Scope scope(context_);
    cuda_.check(cuda_.cuMemcpyAsync(address_of(to), address_of(from), bytes, handle_of(stream)),
                "copy within the GPU");
  }

  void fence(Stream stream, Done done) override {
    context_.run(
        handle_of(stream), [] {}, compute_watcher_, std::move(done));
  }

  void synchronize(Stream stream) override {
    const CudaContext::Scope scope(context_);
    cuda_.check(cuda_.cuStreamSynchronize(handle_of(stream)), "finish work on the GPU");
  }

  void accumulate(Stream stream, DType dtype, const AccumulateArgs& args, SumDone done) override {
    auto sums = std::make_shared<double*>(nullptr);
    const std::size_t blocks = blocks_for(args.elements);
    const auto enqueue = [&] {
      *sums = take_sums();
      AccumulateArgs copy = args;
      std::array<void*, 2> arguments{&copy, static_cast<void*>(sums.get())};
      module_.launch(accumulate_, dtype, blocks, handle_of(stream), arguments.data());
    };
    context_.run(handle_of(stream), enqueue, compute_watcher_,
                 [this, sums, blocks, done = std::move(done)](std::exception_ptr error) {
                   const double sum = error ? 0 : collect_sums(*sums, blocks);
                   done(sum, std::move(error));
                 });
  }

  void decode(Stream stream, const RowsToDecode& rows) override {
    for (auto& [encoding, args, threads] : launches_for(rows)) {
      void* argument = &args;
      module_.launch(decode_[encoding], ceil_div(threads, KernelModule::kThreadsPerBlock),
                     handle_of(stream), &argument);
    }
  }

  void multiply(Stream stream, std::span<const MatrixProducts> all) override {
    std::vector<ProductLaunch> launches;
    for (const auto& each : all)
      std::ranges::copy(launches_for(each), std::back_inserter(launches));
    launch_products(launches, stream);
  }

  void multiply_pairs(Stream stream, const PairProducts& products) override {
    launch_products(launches_for(products), stream);
  }

  void multiply_dense(Stream stream, const DenseProducts& products) override {
    launch_products(launches_for(products), stream);
  }

  void apply_neurons(Stream stream, DType dtype, const element::NeuronArgs& args) override {
    element::NeuronArgs copy = args;
    void* argument = &copy;
    // The kernel alone knows how many are listed.
    const std::size_t warps = std::size_t{args.tokens} *
                              (args.listed != nullptr ? args.layer_neurons / 4 + 1 : args.count);
    const std::size_t blocks =
        ceil_div(warps * element::kWarpThreads, KernelModule::kThreadsPerBlock);
    module_.launch(add_, dtype, std::min(blocks, kMostBlocks), handle_of(stream), &argument);
  }

  element::Mailbox& mailbox() override {
    const std::scoped_lock lock(mutex_);
    if (mailbox_ == nullptr) {
      mailbox_ = static_cast<element::Mailbox*>(context_.allocate_mapped(sizeof(element::Mailbox)));
    }
    return *mailbox_;
  }

  void ask(Stream stream, const element::AskArgs& args) override {
    static_assert(element::kMostSplitPairs <= KernelModule::kThreadsPerBlock);
    element::AskArgs copy = args;
    void* argument = &copy;
    module_.launch(ask_, 1, handle_of(stream), &argument);
  }

  void collect(Stream stream, const element::CollectArgs& args) override {
    element::CollectArgs copy = args;
    void* argument = &copy;
    const std::size_t words = ceil_div(std::size_t{args.pairs} * args.output_bytes, 16);
    const std::size_t blocks = ceil_div(words, KernelModule::kThreadsPerBlock);
    module_.launch(collect_, std::min(blocks, kMostCollectingBlocks), handle_of(stream), &argument);
  }

  void carry(std::span<const Copy> copies, element::U32 number) override {
    const CUdeviceptr count = address_of(reinterpret_cast<std::byte*>(&mailbox().carried));
    const CudaContext::Scope scope(context_);
    queue_copies(copies, carrying_);
    cuda_.check(cuda_.cuStreamWriteValue32(carrying_, count, number, 0),
                "report a copy to the GPU");
  }

  void await_carried() override { synchronize(reinterpret_cast<Stream>(carrying_)); }

  void run(Stream stream, DType dtype, const LayerWork& work) override {
    std::visit([&](auto args) { launch_layer_work(handle_of(stream), dtype, args); }, work);
  }

  void adamw(DType dtype, const AdamWArgs& args, Done done) override {
    const auto enqueue = [&] {
      AdamWArgs copy = args;
      void* argument = &copy;
      module_.launch(adamw_, dtype, blocks_for(args.elements), update_.stream, &argument);
    };
    context_.run(update_.stream, enqueue, update_.watcher, std::move(done));
  }

 private:
  void queue_copies(std::span<const Copy> copies, CUstream stream) const {
    for (const auto& [to, from, bytes] : copies) {
      cuda_.check(cuda_.cuMemcpyAsync(address_of(to), address_of(from), bytes, stream),
                  "copy to or from the GPU");
    }
  }

  void launch_layer_work(CUstream stream, DType dtype, const element::FusedArgs& args) {
    launch_layer_work(stream, dtype, std::span(&args, 1));
  }

  void launch_layer_work(CUstream stream, DType dtype, std::span<const element::FusedArgs> chains) {
    KernelModule::Calls<element::FusedArgs> calls;
    for (const element::FusedArgs& args : chains) {
      const bool is_gate = args.chain == element::Chain::kGate;
      const std::size_t stretches =
          is_gate ? ceil_div(args.width, KernelModule::kThreadsPerBlock) : 1;
      calls.emplace_back(args, args.rows() * stretches);
    }
    module_.launch_together(fused_[static_cast<std::size_t>(dtype)], calls, stream);
  }

  void launch_layer_work(CUstream stream, DType dtype, element::AttentionArgs& args) {
    static_assert(element::kAttendingThreads == KernelModule::kThreadsPerBlock);
    void* argument = &args;
    const std::size_t heads = std::size_t{args.sequences} * args.heads;
    module_.launch(attend_, dtype, heads * args.stretches, stream, &argument);
    module_.launch(join_, dtype, heads, stream, &argument);
  }

  void launch_layer_work(CUstream stream, DType /*dtype*/, element::PortArgs& args) {
    void* argument = &args;
    module_.launch(ports_, args.count + 1, stream, &argument);
  }

  // A stream, and the thread that reports its progress.
  struct Queue {
    CUstream stream;
    Workers watcher;
  };

  void launch_products(const std::vector<ProductLaunch>& launches, Stream stream) const {
    std::map<std::size_t, KernelModule::Calls<element::ProductArgs>> by_encoding;
    for (const auto& [encoding, args, threads] : launches) {
      by_encoding[encoding].emplace_back(args, ceil_div(threads, KernelModule::kThreadsPerBlock));
    }
    for (const auto& [encoding, calls] : by_encoding) {
      module_.launch_together(multiply_[encoding], calls, handle_of(stream));
    }
  }

  // Room for one kernel's per-block sums.
  double* take_sums() {
    const std::scoped_lock lock(mutex_);
    if (spare_sums_.empty()) {
      auto* sums = static_cast<double*>(
          context_.allocate_mapped(kSumsPerAllocation * kMostBlocks * sizeof(double)));
      for (std::size_t i = 0; i < kSumsPerAllocation; ++i) {
        spare_sums_.push_back(sums + i * kMostBlocks);
      }
    }
    double* sums = spare_sums_.back();
    spare_sums_.pop_back();
    return sums;
  }

  double collect_sums(double* sums, std::size_t blocks) {
    const double sum = std::accumulate(sums, sums + blocks, 0.0);
    const std::scoped_lock lock(mutex_);
    spare_sums_.push_back(sums);
    return sum;
  }

  bool may_pin_ = pinning_is_wanted();
  CudaContext context_;
  const CudaDriver& cuda_ = context_.driver();
  bool is_integrated_ = context_.is_integrated();
  GpuPeak& peak_ = peak_on(context_.pci_address());
  KernelModule module_{context_};
  KernelModule::Family adamw_ = module_.find("adamw");
  KernelModule::Family accumulate_ = module_.find("accumulate");
  KernelModule::Family add_ = module_.find("add");
  KernelModule::Family fused_ = module_.find("fused");
  KernelModule::Family attend_ = module_.find("attend");
  KernelModule::Family join_ = module_.find("join");
  CUfunction ports_ = module_.find_one("ports");
  std::vector<CUfunction> decode_ = module_.find_by_encoding("decode");
  std::vector<CUfunction> multiply_ = module_.find_by_encoding("multiply");
  CUfunction ask_ = module_.find_one("ask_host");
  CUfunction collect_ = module_.find_one("collect_from_host");
  element::Mailbox* mailbox_ = nullptr;
  PinnedRanges pinned_;
  SmallCopies small_copies_{module_, pinned_};
  std::mutex mutex_;
  std::vector<double*> spare_sums_;
  Queue to_gpu_{context_.create_stream(), {"to-gpu", 1}};
  Queue from_gpu_{context_.create_stream(), {"from-gpu", 1}};
  Queue update_{context_.create_stream(), {"gpu-adam", 1}};
  CUstream carrying_ = context_.create_stream();
  Workers compute_watcher_{"compute", 1};
};

}  // namespace

std::unique_ptr<Gpu> open_cuda_gpu(int ordinal) { return std::make_unique<CudaGpu>(ordinal); }

}  // namespace overspill
