#include "device/cuda/kernel_module.h"
#include "device/loss_kernels.h"

namespace overspill {
namespace {

class CudaLossKernels final : public LossKernels {
 public:
  explicit CudaLossKernels(int ordinal) : context_(ordinal) {}

  void normalize(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) override {
    void* argument = &args;
    module_.launch(normalize_, dtype, rows, handle_of(stream), &argument);
  }

  void differentiate(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) override {
    void* argument = &args;
    module_.launch(differentiate_, dtype, rows, handle_of(stream), &argument);
  }

 private:
  CudaContext context_;
  KernelModule module_{context_};
  KernelModule::Family normalize_ = module_.find("normalize");
  KernelModule::Family differentiate_ = module_.find("differentiate");
};

}  // namespace

std::unique_ptr<LossKernels> open_cuda_loss_kernels(int ordinal) {
  return std::make_unique<CudaLossKernels>(ordinal);
}

}  // namespace overspill
