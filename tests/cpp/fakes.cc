#include "fakes.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

#include "base/bytes.h"
#include "gpu_threads.h"
#include "kernels/layer_work.h"
#include "kernels/neuron_products.h"

namespace overspill {

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "overspill-test-XXXXXX";
  path_ = mkdtemp(pattern.data());
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TemporaryFolder::write(const std::string& name, std::string_view contents) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << contents;
  return path_ / name;
}

void Delays::pause() {
  std::unique_lock lock(mutex_);
  const auto microseconds = random_() % 50 == 0 ? 3000 : random_() % 100;
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
}

void LateDisk::submit(IoOperation operation) {
  threads_.submit([this, op = std::move(operation)]() mutable {
    delays_.pause();
    if (const auto result = fault_ ? fault_(op) : std::nullopt) return op.finished(*result);
    op.finished(perform(op));
  });
}

LateGpu::~LateGpu() { EXPECT_TRUE(allocations_.empty()) << "GPU memory leaked"; }

void LateGpu::run_late(Workers& queue, std::function<void()> work) {
  queue.submit([this, work = std::move(work)] {
    delays_.pause();
    work();
  });
}

void LateGpu::launch(std::function<void()> kernel) { run_late(compute_, std::move(kernel)); }

bool LateGpu::hold(std::size_t bytes) {
  const std::size_t free_bytes = memory().free_bytes;
  const std::scoped_lock lock(mutex_);
  return bytes <= free_bytes + std::exchange(callers_bytes_, bytes);
}

GpuMemory LateGpu::memory() const {
  const std::scoped_lock lock(mutex_);
  std::size_t used = callers_bytes_;
  for (const auto& [data, bytes] : allocations_) used += bytes;
  peak_bytes_ = std::max(peak_bytes_, used);
  return {total_bytes_, saturating_sub(total_bytes_, used)};
}

std::size_t LateGpu::process_peak_bytes() const {
  const std::size_t used = total_bytes_ - memory().free_bytes;
  const std::scoped_lock lock(mutex_);
  return std::max(peak_bytes_, used);
}

std::size_t LateGpu::pinnable_bytes() const {
  const std::scoped_lock lock(mutex_);
  return pinnable_bytes_;
}

bool LateGpu::pin(std::byte* data, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > pinnable_bytes_) return false;
  pinnable_bytes_ -= pinned_[data] = bytes;
  return true;
}

void LateGpu::unpin(std::byte* data) noexcept {
  const std::scoped_lock lock(mutex_);
  pinnable_bytes_ += pinned_.extract(data).mapped();
}

const std::byte* LateGpu::reach(const std::byte* data, std::size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto holds = [&](const auto& range) {
    return range.first <= data && data + bytes <= range.first + range.second;
  };
  return std::ranges::any_of(pinned_, holds) ? data : nullptr;
}

void LateGpu::synchronize(Stream stream) {
  Waiter waiter;
  fence(stream, waiter.add());
  waiter.wait();
}

element::Mailbox& LateGpu::mailbox() {
  if (!mailbox_) mailbox_ = std::make_unique<element::Mailbox>();
  return *mailbox_;
}

void LateGpu::ask(Stream /*stream*/, const element::AskArgs& args) {
  launch([args] {
    element::Mailbox& mailbox = *args.mailbox;
    std::copy_n(static_cast<const element::U8*>(args.inputs), args.input_bytes, &mailbox.inputs[0]);
    if (args.choices != nullptr)
      std::copy_n(args.choices, args.question.pairs, &mailbox.choices[0]);
    mailbox.question = args.question;
    mailbox.gpu_nanoseconds = 1000;
    std::atomic_ref(mailbox.asked) = ++args.desk->asked;
    while (std::atomic_ref(mailbox.ordered) != args.desk->asked) std::this_thread::yield();
    args.desk->order = mailbox.order;
  });
}

void LateGpu::collect(Stream /*stream*/, const element::CollectArgs& args) {
  launch([args] {
    std::atomic_ref(args.mailbox->collecting) = args.desk->asked;
    while (std::atomic_ref(args.mailbox->answered) != args.desk->asked) std::this_thread::yield();
    for (element::U32 pair = 0; pair < args.pairs; ++pair) {
      const std::size_t skipped = args.first_host_byte(pair);
      const std::size_t first = std::size_t{pair} * args.output_bytes + skipped;
      std::memcpy(static_cast<std::byte*>(args.outputs) + first, &args.mailbox->outputs[first],
                  args.output_bytes - skipped);
    }
  });
}

void LateGpu::carry(std::span<const Copy> copies, element::U32 number) {
  run_late(carrying_,
           [=, this, all = std::vector(copies.begin(), copies.end()), time = copy_time_] {
             std::this_thread::sleep_for(time);
             for (const Copy& each : all) std::memcpy(each.to, each.from, each.bytes);
             std::atomic_ref(mailbox_->carried) = number;
           });
}

void LateGpu::await_carried() {
  Waiter waiter;
  carrying_.submit([done = waiter.add()] { done(nullptr); });
  waiter.wait();
}

std::byte* LateGpu::allocate(std::size_t bytes) {
  // NaNs in every format, to show any read of memory that was never filled.
  auto* data = static_cast<std::byte*>(std::memset(std::malloc(bytes), 0xff, bytes));
  const std::scoped_lock lock(mutex_);
  allocations_[data] = bytes;
  return data;
}

void LateGpu::free(std::byte* data) noexcept {
  const std::scoped_lock lock(mutex_);
  allocations_.erase(data);
  std::free(data);
}

void LateGpu::copy(Direction direction, std::byte* to, const std::byte* from, std::size_t bytes,
                   Done done) {
  run_late(direction == Direction::kToGpu ? to_gpu_ : from_gpu_, [=, time = copy_time_] {
    std::this_thread::sleep_for(time);
    std::memcpy(to, from, bytes);
    done(nullptr);
  });
}

void LateGpu::copy_each(Direction direction, std::vector<Copy> copies, Done done) {
  run_late(direction == Direction::kToGpu ? to_gpu_ : from_gpu_, [=] {
    for (const Copy& each : copies) std::memcpy(each.to, each.from, each.bytes);
    done(nullptr);
  });
}

void LateGpu::decode(Stream /*stream*/, const RowsToDecode& rows) {
  launch([launches = launches_for(rows)] { decode_as_a_gpu(launches); });
}

void LateGpu::multiply(Stream /*stream*/, std::span<const MatrixProducts> all) {
  for (const MatrixProducts& each : all) {
    launch([launches = launches_for(each)] { multiply_as_a_gpu(launches); });
  }
}

void LateGpu::multiply_pairs(Stream /*stream*/, const PairProducts& products) {
  launch([launches = launches_for(products)] { multiply_as_a_gpu(launches); });
}

void LateGpu::multiply_dense(Stream /*stream*/, const DenseProducts& products) {
  launch([launches = launches_for(products)] { multiply_as_a_gpu(launches); });
}

void LateGpu::run(Stream /*stream*/, DType dtype, const LayerWork& work) {
  launch([=] { run_on_host(dtype, work); });
}

void LateGpu::apply_neurons(Stream /*stream*/, DType dtype, const NeuronArgs& args) {
  launch([=] {
    std::vector<element::Neuron> neurons;
    if (args.listed != nullptr) neurons.assign(args.listed, args.listed + *args.listed_count);
    for (element::U32 i = 0; i < args.count; ++i)
      neurons.push_back({args.records[i], args.neurons[i]});
    add_neurons_exactly(select_cpu_kernels(), dtype, args, neurons,
                        static_cast<double*>(args.outputs));
  });
}

void LateGpu::copy_on(Stream /*stream*/, std::byte* to, const std::byte* from, std::size_t bytes) {
  launch([=] { std::memcpy(to, from, bytes); });
}

void LateGpu::fence(Stream /*stream*/, Done done) {
  compute_.submit([done = std::move(done)] { done(nullptr); });
}

void LateGpu::accumulate(Stream /*stream*/, DType dtype, const AccumulateArgs& args, SumDone done) {
  launch([=] { done(select_cpu_kernels().accumulate(dtype, args, 0, args.elements), nullptr); });
}

void LateGpu::adamw(DType dtype, const AdamWArgs& args, Done done) {
  run_late(update_, [=] {
    select_cpu_kernels().adamw(dtype, args, 0, args.elements);
    done(nullptr);
  });
}

Hardware hardware_with(std::unique_ptr<Gpu> gpu, std::unique_ptr<IoBackend> io,
                       std::size_t threads) {
  return {std::move(gpu), std::move(io), Caching::kDirectIfPossible, &select_cpu_kernels(),
          threads};
}

}  // namespace overspill
