#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "base/done.h"
#include "base/workers.h"
#include "device/cuda/driver.h"

namespace overspill {

// A share in a device's primary context, and the owner of the handles made in it. Thread-safe.
class CudaContext {
 public:
  // Makes the context current on this thread, and restores the previous one afterwards.
  class Scope {
   public:
    explicit Scope(const CudaContext& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const CudaDriver& cuda_;
    bool pushed_;
  };

  explicit CudaContext(int ordinal);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  [[nodiscard]] const CudaDriver& driver() const { return cuda_; }
  [[nodiscard]] std::string device_name() const;
  // "" if it has none.
  [[nodiscard]] std::string pci_address() const;
  [[nodiscard]] bool is_integrated() const;

  // The results below last as long as this object.
  CUstream create_stream();
  CUmodule load_module(const char* ptx);
  // Host memory that kernels can write.
  void* allocate_mapped(std::size_t bytes);

  // Runs `enqueue`, which adds work to `stream`, then has `watcher` wait for the stream to reach
  // that point and call `done`. A failure of either goes to `done`.
  void run(CUstream stream, const std::function<void()>& enqueue, Workers& watcher, Done done);

 private:
  CUevent take_event();
  void at_destruction(std::function<void()> cleanup);

  const CudaDriver& cuda_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  std::mutex mutex_;
  std::vector<CUevent> spare_events_;
  std::vector<std::function<void()>> cleanups_;
};

}  // namespace overspill
