#include "device/cuda/kernel_module.h"

namespace overspill {

extern const char* const kKernelsPtx;

KernelModule::KernelModule(CudaContext& context)
    : context_(context), module_(context.load_module(kKernelsPtx)) {}

KernelModule::Family KernelModule::find(const std::string& name) const {
  constexpr std::array kFormatNames{"Float32", "BFloat16", "Float16"};
  const CudaContext::Scope scope(context_);
  const CudaDriver& cuda = context_.driver();
  Family family{};
  for (std::size_t i = 0; i < family.size(); ++i) {
    cuda.check(cuda.cuModuleGetFunction(&family[i], module_, (name + kFormatNames[i]).c_str()),
               "find a GPU kernel");
  }
  return family;
}

void KernelModule::launch(const Family& kernel, DType dtype, std::size_t blocks, CUstream stream,
                          void** arguments) const {
  const CudaContext::Scope scope(context_);
  const CudaDriver& cuda = context_.driver();
  cuda.check(cuda.cuLaunchKernel(kernel[static_cast<std::size_t>(dtype)], blocks, 1, 1,
                                 kThreadsPerBlock, 1, 1, 0, stream, arguments, nullptr),
             "launch a GPU kernel");
}

}  // namespace overspill
