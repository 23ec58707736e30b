#pragma once

#include <gmock/gmock.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "device/processors.h"

namespace overspill {

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ / name; }
  // Makes the folders that `name` needs, and returns the file's path.
  std::string write(const std::string& name, std::string_view contents) const;  // NOLINT

 private:
  std::filesystem::path path_;
};

// Seeded pauses, mostly short and now and then long.
class Delays {
 public:
  void pause();

 private:
  std::mutex mutex_;
  std::mt19937 random_{1};
};

// A disk whose operations start late and finish out of order. `fault` may replace an operation's
// result, or shorten the operation.
class LateDisk final : public IoBackend {
 public:
  using Fault = std::function<std::optional<std::int64_t>(IoOperation&)>;
  explicit LateDisk(Fault fault = {}) : fault_(std::move(fault)) {}

  [[nodiscard]] const char* name() const override { return "late"; }
  void submit(IoOperation operation) override;

 private:
  Fault fault_;
  Delays delays_;
  Workers threads_{"late-io", 4};
};

// A GPU made of host memory, on which all work runs late, on a thread for each queue. Code that
// does not wait for it computes wrong values, and races under ThreadSanitizer.
class LateGpu final : public Gpu {
 public:
  explicit LateGpu(bool allows_pinning = true, std::size_t total_bytes = std::size_t{1} << 30)
      : pinnable_bytes_(allows_pinning ? SIZE_MAX : 0), total_bytes_(total_bytes) {}
  ~LateGpu() override;

  // Queues the caller's own work on the compute stream.
  void launch(std::function<void()> kernel);
  // Makes each copy over the link take this long. Call it while none is running.
  void slow_link(std::chrono::milliseconds copy_time) { copy_time_ = copy_time; }
  // Sets how much memory the caller holds, and returns whether the card had room for it.
  bool hold(std::size_t bytes);
  // Call these before it is used.
  void cap_pinning(std::size_t bytes) { pinnable_bytes_ = bytes; }
  void share_ram() { shares_ram_ = true; }
  // What the cap still allows.
  [[nodiscard]] std::size_t pinnable_bytes() const;

  [[nodiscard]] std::string name() const override { return "late"; }
  [[nodiscard]] bool shares_ram() const override { return shares_ram_; }
  [[nodiscard]] GpuMemory memory() const override;
  [[nodiscard]] std::size_t process_peak_bytes() const override;
  std::byte* allocate(std::size_t bytes) override;
  void free(std::byte* data) noexcept override;
  bool pin(std::byte* data, std::size_t bytes) override;
  void unpin(std::byte* data) noexcept override;
  [[nodiscard]] const std::byte* reach(const std::byte* data, std::size_t bytes) const override;
  void synchronize(Stream stream) override;
  element::Mailbox& mailbox() override;
  void ask(Stream stream, const element::AskArgs& args) override;
  void collect(Stream stream, const element::CollectArgs& args) override;
  void carry(std::span<const Copy> copies, element::U32 number) override;
  void await_carried() override;
  void copy(Direction direction, std::byte* to, const std::byte* from, std::size_t bytes,
            Done done) override;
  void copy_each(Direction direction, std::vector<Copy> copies, Done done) override;
  void decode(Stream stream, const RowsToDecode& rows) override;
  void multiply(Stream stream, std::span<const MatrixProducts> all) override;
  void run(Stream stream, DType dtype, const LayerWork& work) override;
  void multiply_pairs(Stream stream, const PairProducts& products) override;
  void multiply_dense(Stream stream, const DenseProducts& products) override;
  void apply_neurons(Stream stream, DType dtype, const element::NeuronArgs& args) override;
  void copy_on(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) override;
  void fence(Stream stream, Done done) override;
  void accumulate(Stream stream, DType dtype, const AccumulateArgs& args, SumDone done) override;
  void adamw(DType dtype, const AdamWArgs& args, Done done) override;

 private:
  void run_late(Workers& queue, std::function<void()> work);

  std::size_t pinnable_bytes_;
  bool shares_ram_ = false;
  std::chrono::milliseconds copy_time_{0};
  std::size_t total_bytes_;
  mutable std::mutex mutex_;
  std::map<std::byte*, std::size_t> allocations_;
  std::map<std::byte*, std::size_t> pinned_;
  std::unique_ptr<element::Mailbox> mailbox_;
  std::size_t callers_bytes_ = 0;
  mutable std::size_t peak_bytes_ = 0;
  Delays delays_;
  Workers to_gpu_{"late-up", 1};
  Workers from_gpu_{"late-down", 1};
  Workers carrying_{"late-carry", 1};
  Workers update_{"late-adam", 1};
  Workers compute_{"late-run", 1};
};

Hardware hardware_with(std::unique_ptr<Gpu> gpu, std::unique_ptr<IoBackend> io,
                       std::size_t threads = 2);

// Matches a call that throws `Exception` with `text` in its message.
template <typename Exception>
auto throws(const std::string& text) {
  return testing::ThrowsMessage<Exception>(testing::HasSubstr(text));
}

}  // namespace overspill
