#pragma once

#include <cuda.h>

namespace overspill {

// cuda.h renames many of these to their _v2 forms, in this list and at each call alike.
#define OVERSPILL_CUDA_FUNCTIONS(X) \
  X(cuInit)                         \
  X(cuGetErrorString)               \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetName)                \
  X(cuDeviceGetPCIBusId)            \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDevicePrimaryCtxRelease)      \
  X(cuCtxPushCurrent)               \
  X(cuCtxPopCurrent)                \
  X(cuMemGetInfo)                   \
  X(cuMemAlloc)                     \
  X(cuMemFree)                      \
  X(cuMemHostAlloc)                 \
  X(cuMemFreeHost)                  \
  X(cuMemHostRegister)              \
  X(cuMemHostUnregister)            \
  X(cuMemHostGetDevicePointer)      \
  X(cuMemcpyAsync)                  \
  X(cuStreamCreate)                 \
  X(cuStreamDestroy)                \
  X(cuStreamSynchronize)            \
  X(cuStreamWriteValue32)           \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventRecord)                  \
  X(cuEventSynchronize)             \
  X(cuModuleLoadData)               \
  X(cuModuleUnload)                 \
  X(cuModuleGetFunction)            \
  X(cuLaunchKernel)

// The CUDA driver, found at run time so that one build serves machines with and without a GPU.
struct CudaDriver {
  // Loads it on first use. Throws Error if there is none.
  static const CudaDriver& get();

  // Throws Error unless `result` is success. `action` completes "cannot ...".
  void check(CUresult result, const char* action) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator.
#define OVERSPILL_DECLARE(function) decltype(&::function) function = nullptr;
  OVERSPILL_CUDA_FUNCTIONS(OVERSPILL_DECLARE)
#undef OVERSPILL_DECLARE
};

}  // namespace overspill
