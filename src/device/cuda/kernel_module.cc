#include "device/cuda/kernel_module.h"

#include "formats/formats.h"
#include "overspill/error.h"

namespace overspill {

extern const char* const kKernelsPtx;
extern const char* const kOlderKernelsPtx;  // For the cards that refuse those. It may be empty.

namespace {

CUmodule load_kernels(CudaContext& context) {
  try {
    return context.load_module(kKernelsPtx);
  } catch (const Error&) {
    if (*kOlderKernelsPtx == '\0') throw;
    return context.load_module(kOlderKernelsPtx);
  }
}

}  // namespace

KernelModule::KernelModule(CudaContext& context)
    : context_(context), module_(load_kernels(context)) {}

CUfunction KernelModule::find_one(const std::string& name) const {
  const CudaContext::Scope scope(context_);
  const CudaDriver& cuda = context_.driver();
  CUfunction kernel = nullptr;
  cuda.check(cuda.cuModuleGetFunction(&kernel, module_, name.c_str()), "find a GPU kernel");
  return kernel;
}

KernelModule::Family KernelModule::find(const std::string& name) const {
  return {find_one(name + "Float32"), find_one(name + "BFloat16"), find_one(name + "Float16")};
}

std::vector<CUfunction> KernelModule::find_by_encoding(const std::string& name) const {
#define OVERSPILL_KERNEL(Format) find_one(name + #Format),
  return {OVERSPILL_FORMATS(OVERSPILL_KERNEL)};
#undef OVERSPILL_KERNEL
}

void KernelModule::launch(CUfunction kernel, std::size_t blocks, CUstream stream,
                          void** arguments) const {
  const CudaContext::Scope scope(context_);
  const CudaDriver& cuda = context_.driver();
  cuda.check(cuda.cuLaunchKernel(kernel, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0, stream, arguments,
                                 nullptr),
             "launch a GPU kernel");
}

void KernelModule::launch(const Family& kernel, DType dtype, std::size_t blocks, CUstream stream,
                          void** arguments) const {
  launch(kernel[static_cast<std::size_t>(dtype)], blocks, stream, arguments);
}

}  // namespace overspill
