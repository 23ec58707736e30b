#include "device/cuda/context.h"

#include <array>
#include <utility>

namespace overspill {

// If the push fails, so does the call made under it, and that call reports why.
CudaContext::Scope::Scope(const CudaContext& context)
    : cuda_(context.cuda_), pushed_(cuda_.cuCtxPushCurrent(context.context_) == CUDA_SUCCESS) {}

CudaContext::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) cuda_.cuCtxPopCurrent(&popped);
}

CudaContext::CudaContext(int ordinal) : cuda_(CudaDriver::get()) {
  cuda_.check(cuda_.cuDeviceGet(&device_, ordinal), "find the GPU");
  cuda_.check(cuda_.cuDevicePrimaryCtxRetain(&context_, device_), "open the GPU");
}

CudaContext::~CudaContext() {
  {
    const Scope scope(*this);
    for (const auto& cleanup : cleanups_) cleanup();
  }
  cuda_.cuDevicePrimaryCtxRelease(device_);
}

std::string CudaContext::device_name() const {
  std::array<char, 256> name{};
  cuda_.check(cuda_.cuDeviceGetName(name.data(), name.size(), device_), "name the GPU");
  return name.data();
}

std::string CudaContext::pci_address() const {
  std::array<char, 32> address{};
  cuda_.cuDeviceGetPCIBusId(address.data(), address.size(), device_);
  return address.data();
}

bool CudaContext::is_integrated() const {
  int integrated = 0;
  cuda_.check(cuda_.cuDeviceGetAttribute(&integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, device_),
              "describe the GPU");
  return integrated != 0;
}

void CudaContext::at_destruction(std::function<void()> cleanup) {
  const std::scoped_lock lock(mutex_);
  cleanups_.push_back(std::move(cleanup));
}

CUstream CudaContext::create_stream() {
  const Scope scope(*this);
  CUstream stream = nullptr;
  // A blocking stream would take turns with the default one, on which PyTorch computes.
  cuda_.check(cuda_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a CUDA stream");
  at_destruction([this, stream] { cuda_.cuStreamDestroy(stream); });
  return stream;
}

CUmodule CudaContext::load_module(const char* ptx) {
  const Scope scope(*this);
  CUmodule module = nullptr;
  cuda_.check(cuda_.cuModuleLoadData(&module, ptx),
              "load overspill's GPU kernels, which may need a newer NVIDIA driver");
  at_destruction([this, module] { cuda_.cuModuleUnload(module); });
  return module;
}

void* CudaContext::allocate_mapped(std::size_t bytes) {
  const Scope scope(*this);
  void* data = nullptr;
  cuda_.check(cuda_.cuMemHostAlloc(&data, bytes, CU_MEMHOSTALLOC_DEVICEMAP), "pin host memory");
  at_destruction([this, data] { cuda_.cuMemFreeHost(data); });
  return data;
}

CUevent CudaContext::take_event() {
  CUevent event = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    if (!spare_events_.empty()) {
      event = spare_events_.back();
      spare_events_.pop_back();
      return event;
    }
  }
  // Watchers sleep: the cores are needed for the update.
  cuda_.check(cuda_.cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING),
              "create a CUDA event");
  at_destruction([this, event] { cuda_.cuEventDestroy(event); });
  return event;
}

void CudaContext::run(CUstream stream, const std::function<void()>& enqueue, Workers& watcher,
                      Done done) {
  CUevent event = nullptr;
  const auto error = capture_error([&] {
    const Scope scope(*this);
    event = take_event();
    enqueue();
    cuda_.check(cuda_.cuEventRecord(event, stream), "record a CUDA event");
  });
  watcher.submit([this, event, error, done = std::move(done)] {
    done(error ? error : capture_error([&] {
      const Scope scope(*this);
      cuda_.check(cuda_.cuEventSynchronize(event), "finish work on the GPU");
      const std::scoped_lock lock(mutex_);
      spare_events_.push_back(event);
    }));
  });
}

}  // namespace overspill
